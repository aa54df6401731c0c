#include "common/data/corpus.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/data/chunk_encoder.h"
#include "common/data/examples.h"
#include "common/data/stream_samples.h"

namespace tlcoord {
namespace {

void report_cuts(const char* key, const ExampleSamples& samples, int sequence_length, const Notify& notify) {
  if (samples.count() == 0) {
    throw InputError("every prompt of {} is longer than data.sequence_length, {}; raise it, or shorten them",
                     key, sequence_length);
  }
  std::vector<std::string> effects;
  if (samples.cut() > 0) effects.push_back("cuts " + format_count(samples.cut()));
  if (samples.left_out() > 0)
    effects.push_back(fmt::format("leaves out {} whose prompts fill it", format_count(samples.left_out())));
  if (effects.empty()) return;
  notify(fmt::format("{}: of {} examples, a sequence length of {} {}; the longest needs {}", key,
                     format_count(samples.count() + samples.left_out()), sequence_length,
                     join(effects, " and "), samples.longest()));
}

}  // namespace

uint64_t Corpus::checksum_of_ids() const {
  uint64_t hash = 0;
  for (const v1::InputFile& file : files_) hash = scramble(hash + cache_.checksum_of_ids(file));
  return hash;
}

std::vector<TokenFile> Corpus::open_files() const {
  std::vector<TokenFile> files;
  SampleKinds kinds;
  for (const v1::InputFile& input : files_) {
    const TokenFile& file = files.emplace_back(cache_.open(input));
    if (file.size() > 0)
      kinds.note(file.examples() > 0 ? SampleKinds::kExample : SampleKinds::kDocument, input.path());
  }
  return files;
}

std::optional<int64_t> Corpus::longest_example() const {
  std::vector<TokenFile> files = open_files();
  if (std::ranges::none_of(files, &TokenFile::examples)) return std::nullopt;
  return ExampleSamples(std::move(files), INT32_MAX).longest();
}

std::unique_ptr<SampleSource> Corpus::open(int sequence_length, std::optional<int32_t> document_end,
                                           const Notify& notify) const {
  if (empty()) return nullptr;
  std::vector<TokenFile> files = open_files();
  if (std::ranges::any_of(files, &TokenFile::examples)) {
    auto samples = std::make_unique<ExampleSamples>(std::move(files), sequence_length);
    report_cuts(key_, *samples, sequence_length, notify);
    return samples;
  }
  auto samples = std::make_unique<StreamSamples>(std::move(files), sequence_length, document_end);
  if (samples->count() == 0) {
    throw InputError("{} ({}) has {}, but one sample needs {}; add data or lower data.sequence_length", key_,
                     files_[0].path(), count_of(samples->stream_tokens(), "token"), sequence_length + 1);
  }
  return samples;
}

}  // namespace tlcoord
