// tlcoord preview: the job's samples, read through the code that ranks read them with.

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <span>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/data/model_tokenizer.h"
#include "common/output/job_data.h"
#include "common/output/model_files.h"
#include "common/spec/run_length.h"
#include "common/tokenizer/decode.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_argument.h"
#include "coordinator/cli/local_model.h"
#include "coordinator/cli/terminal.h"
#include "coordinator/cli/text_output.h"
#include "proto/job/data.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

constexpr const char* kOpen = "⟦";
constexpr const char* kClose = "⟧";
constexpr const char* kCountedColour = "\x1B[32m";
constexpr const char* kPlainColour = "\x1B[0m";
constexpr const char* kIndent = "  | ";

std::string amount(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

int64_t count_targets(const TokenSample& sample) {
  return std::ssize(sample.targets) - std::ranges::count(sample.targets, -1);
}

std::vector<std::string> size_row(const std::string& key, const SampleSource& samples) {
  if (!samples.lengths_vary()) {
    return {key, amount(samples.count(), "sample"), amount(samples.count() * samples.tokens(0), "token")};
  }
  int64_t tokens = 0;
  int64_t counted = 0;
  for (int64_t index = 0; index < samples.count(); ++index) {
    const TokenSample sample = samples.read(index);
    tokens += std::ssize(sample.inputs);
    counted += count_targets(sample);
  }
  return {key, amount(samples.count(), "sample"),
          fmt::format("{}, of which {} count ({:.0f}%)", amount(tokens, "token"), format_count(counted),
                      100.0 * static_cast<double>(counted) / static_cast<double>(tokens))};
}

std::string describe_sizes(const v1::Job& job, const Datasets& datasets, int sequence_length) {
  Rows rows;
  if (datasets.training) rows.push_back(size_row("data.train", *datasets.training));
  for (const ValidationSet& set : datasets.validation)
    rows.push_back(size_row(set.name.empty() ? "validation" : "validation " + set.name, *set.samples));
  std::string text = table(rows) + fmt::format("\nThe sequence length is {}.", format_count(sequence_length));
  if (!datasets.training) return text + "\n";
  const v1::Train& train = job.train();
  const int64_t samples = datasets.training->count();
  const int64_t steps = train.epochs() > 0 ? steps_of_epochs(train, samples) : train.steps();
  const double epochs = static_cast<double>(steps) * train.global_batch_size() / static_cast<double>(samples);
  return text + fmt::format(" The run has {} of {}: {:.2f} epochs.\n", amount(steps, "step"),
                            amount(train.global_batch_size(), "sample"), epochs);
}

class SamplePrinter {
 public:
  SamplePrinter(const v1::Job& job, bool reads_text) : is_bytes_(reads_text) {
    if (const std::optional<fs::path> path = find_tokenizer(job)) {
      try {
        tokenizer_ = parse_tokenizer(*path, tokenizer_files_of(job), job.model().config_json());
      } catch (const InputError& error) {  // a job on token files does not need it
        show_notice(fmt::format("samples are shown as token ids, because of {}", error.what()));
      }
    }
  }

  void print(const std::string& title, const TokenSample& sample) const {
    show_result(fmt::format(
        "\n{}: {}, of which {} count{}\n", title, amount(std::ssize(sample.inputs), "token"),
        format_count(count_targets(sample)),
        sample.lengths.size() > 1 ? fmt::format(", in {} sequences", sample.lengths.size()) : ""));
    size_t begin = 0;
    for (const int32_t length : sample.lengths) {
      if (begin > 0) show_result("\n");
      print_sequence(std::span(sample.inputs).subspan(begin, length),
                     std::span(sample.targets).subspan(begin, length));
      begin += length;
    }
  }

 private:
  // A token counts if it is the target of the one before it. The last target is no input.
  void print_sequence(std::span<const int32_t> inputs, std::span<const int32_t> targets) const {
    std::vector<int32_t> tokens(inputs.begin(), inputs.end());
    if (targets.back() >= 0) tokens.push_back(targets.back());
    const auto counts = [&](size_t at) { return at > 0 && targets[at - 1] >= 0; };
    show_result(kIndent);
    for (size_t begin = 0, end = 0; begin < tokens.size(); begin = end) {
      while (end < tokens.size() && counts(end) == counts(begin)) ++end;
      const std::string text = replace_all(text_of(std::span(tokens).subspan(begin, end - begin)), "\n",
                                           std::string("\n") + kIndent);
      if (!counts(begin)) {
        show_result(text);
        continue;
      }
      if (has_colour_) std::fputs(kCountedColour, stdout);
      show_result(kOpen + text + kClose);
      if (has_colour_) std::fputs(kPlainColour, stdout);
    }
    show_result("\n");
  }

  std::string text_of(std::span<const int32_t> tokens) const {
    if (!tokenizer_ && is_bytes_) return repair_utf8(std::string(tokens.begin(), tokens.end()));
    if (!tokenizer_) return fmt::format(" {} ", fmt::join(tokens, " "));
    // A character can span several tokens, so ordinary tokens are decoded together.
    const auto stands_alone = [&](int32_t token) {
      return tokenizer_->decoding == Decoding::kUnsupported || !tokenizer_->spellings.contains(token) ||
             is_special_token(*tokenizer_, token);
    };
    std::string text;
    while (!tokens.empty()) {
      const size_t ordinary = std::ranges::find_if(tokens, stands_alone) - tokens.begin();
      text += ordinary > 0 ? decode_continuation(*tokenizer_, tokens.first(ordinary))
                           : text_of_token(*tokenizer_, tokens[0]);
      tokens = tokens.subspan(std::max<size_t>(ordinary, 1));
    }
    return text;
  }

  std::optional<TokenizerFile> tokenizer_;
  bool is_bytes_;  // if there is no tokenizer
  bool has_colour_ = can_redraw(stdout) && std::getenv("NO_COLOR") == nullptr;
};

void preview(v1::Job stated, int sample_count) {
  const auto [earlier, job] = find_local_model(stated);
  const TemporaryFolder scratch("tlcoord-preview");
  ActivityLine activity;
  const Notify notify = [&](const std::string& notice) {
    activity.clear();
    show_notice(notice);
  };
  const JobData data(job, scratch.path(), notify, std::bind_front(&ActivityLine::show, &activity));
  const v1::Inputs inputs = data.admit();
  const int sequence_length = data.sequence_length(earlier);
  const Datasets datasets = open_datasets(job, inputs, data.cache(), sequence_length, notify);
  activity.clear();
  show_result(describe_sizes(job, datasets, sequence_length));
  if (sample_count == 0) return;

  show_result(fmt::format("The loss counts the tokens between {} and {}.\n", kOpen, kClose));
  const SamplePrinter printer(job, data.has_text());
  const SampleSource& samples = datasets.training ? *datasets.training : *datasets.validation.at(0).samples;
  for (int64_t index = 0; index < std::min<int64_t>(sample_count, samples.count()); ++index)
    printer.print(fmt::format("Sample {}", index + 1), samples.read(index));
}

}  // namespace

ExitStatus preview_command(const Arguments& arguments) {
  const JobFile file = load_job(arguments);
  if (!task_of(file.job).reads_datasets)
    throw InputError("{} neither trains nor evaluates a model, so it has no samples to show",
                     arguments.job_file);
  file.locating([&] { preview(file.job, arguments.samples); });
  return kExitOk;
}

}  // namespace tlcoord
