#include "worker/engine/runtime/job_inputs.h"

#include "common/base/log.h"
#include "common/data/chat_setup.h"
#include "common/data/corpus.h"
#include "common/data/token_writer.h"
#include "common/output/prepared_files.h"
#include "common/plan/settings.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

// The cache may be deleted at any time, so the ranks can make it again from the job's files.
void restore_cache(const v1::RankStart& start, const v1::Inputs& inputs, const TokenCache& cache,
                   Groups& groups, Supervisor& supervisor) {
  std::vector<v1::InputFile> files(inputs.training().begin(), inputs.training().end());
  files.insert(files.end(), inputs.validation().begin(), inputs.validation().end());
  const Communicator& world = groups.world();
  std::vector<v1::InputFile> missing;
  for (size_t index = world.rank(); index < files.size(); index += world.size()) {
    if (!cache.has(files[index])) missing.push_back(files[index]);
  }
  if (groups.all_agree(missing.empty())) return;

  const ModelFiles model_files = read_prepared_model_files(start.job());
  std::optional<TokenizerFile> tokenizer;
  std::optional<ChatSetup> chat;
  for (const v1::InputFile& input : missing) {
    const DataFile file{input.path(), static_cast<FileFormat>(input.format())};
    if (file.is_text() && !tokenizer && model_files.contains("tokenizer.json")) {
      tokenizer = parse_tokenizer("tokenizer.json", model_files, start.job().model().config_json());
      chat.emplace(model_files, *tokenizer, start.job().data());
    }
    log::info("reading {} again, since its cache is gone", input.path());
    const v1::InputFile again = cache.admit(
        file, tokenizer ? &*tokenizer : nullptr, [](const std::string&) {}, chat ? &*chat : nullptr);
    if (again.index_checksum() != input.index_checksum())
      throw InputError("{} has changed since the job was submitted; restore it to resume", input.path());
  }
  supervisor.barrier("tokenised", world.rank(), world.size());  // may take longer than a collective may wait
}

}  // namespace

JobInputs open_inputs(const v1::RankStart& start, Groups& groups, Supervisor& supervisor) {
  const v1::Job& job = start.job();
  const v1::Inputs prepared = read_prepared_inputs(job, start.preparation());
  const TokenCache cache(fs::path(job.output()) / "cache", start.plan().architecture().vocab_size());
  restore_cache(start, prepared, cache, groups, supervisor);

  JobInputs inputs{.datasets = open_datasets(job, prepared, cache, start.plan().sequence_length(),
                                             [](const std::string&) {})};
  // Fingerprints read much of the data, so a node whose copy differs is found before step 1.
  if (start.attempt().number() == 0) {
    if (inputs.datasets.training) inputs.datasets.training->fingerprint();
    for (const ValidationSet& set : inputs.datasets.validation) set.samples->fingerprint();
  }
  for (const v1::InputFile& file :
       job.data().validation_split() > 0 ? prepared.training() : prepared.validation())
    inputs.validation_files.push_back(file.path());
  if (mode_of(start.plan()) != Mode::kTraining) return inputs;
  inputs.record = parse_run_record(prepared.run_json(), "the job's record");
  if (start.rank() == 0) inputs.model_files = read_prepared_model_files(job);
  return inputs;
}

}  // namespace tlcoord
