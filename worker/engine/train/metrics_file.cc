#include "worker/engine/train/metrics_file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>

#include <algorithm>
#include "common/base/json.h"
#include "common/base/json_integers.h"
#include "common/base/log.h"
#include "common/output/output_folder.h"

namespace tlcoord {
namespace {

constexpr int64_t kTailBytes = 1 << 20;
constexpr size_t kRecentSteps = 8192;

std::optional<StepMetrics> parse_line(std::string_view text) {
  try {
    const Json line = Json::parse(text);
    for (const char* key : {"step", "generation", "tokens"}) {
      if (line.contains(key) && !is_count(line[key])) return std::nullopt;
    }
    StepMetrics metrics{line.at("step"), line.at("loss"),         line.at("grad_norm"),
                        line.at("lr"),   line.at("step_seconds"), line.at("tokens_per_second")};
    if (line.contains("validation_loss")) metrics.validation_loss = line["validation_loss"].get<double>();
    metrics.validation_losses = line.value("validation_losses", metrics.validation_losses);
    metrics.generation = line.value("generation", int64_t{0});
    metrics.epoch = line.value("epoch", 0.0);
    metrics.tokens = line.value("tokens", int64_t{0});
    if (line.contains("aux_loss"))
      metrics.routing = {line["aux_loss"], line.at("max_expert_load"), line.at("min_expert_load")};
    return metrics;
  } catch (const Json::exception&) {
    return std::nullopt;  // the file is the user's to edit
  }
}

// The last whole line that is a step's. An editor may have left others after it, such as an empty one.
std::optional<StepMetrics> last_line_of(std::string_view tail) {
  for (size_t end = tail.rfind('\n'); end != std::string_view::npos;) {
    tail = tail.substr(0, end);
    end = tail.rfind('\n');
    if (std::optional<StepMetrics> metrics = parse_line(tail.substr(end + 1))) return metrics;
  }
  return std::nullopt;
}

void append_whole(File& file, std::string_view lines) {
  const int64_t whole_lines_end = file.size();
  try {
    file.write(lines);
  } catch (const FileError&) {
    if (file.size() > whole_lines_end) file.truncate(whole_lines_end);
    throw;
  }
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& output) : file_(output / kMetricsName, O_RDWR | O_CREAT | O_APPEND) {
  // A full disk or a power cut can leave half a line.
  const int64_t tail_begin = std::max<int64_t>(0, file_.size() - kTailBytes);
  const std::string tail = file_.read_at(tail_begin, kTailBytes);
  const size_t whole = tail.rfind('\n') + 1;
  if (whole < tail.size()) file_.truncate(tail_begin + static_cast<int64_t>(whole));
  last_found_ = last_line_of(tail);
}

std::optional<StepMetrics> read_last_metrics(const fs::path& output) {
  if (!path_exists(output / kMetricsName)) return std::nullopt;
  const File file = File::open_to_read(output / kMetricsName);
  return last_line_of(file.read_at(std::max<int64_t>(0, file.size() - kTailBytes), kTailBytes));
}

Json MetricsFile::append(const StepMetrics& metrics) {
  OrderedJson line = {{"step", metrics.step},
                      {"attempt", metrics.attempt},
                      {"generation", metrics.generation},
                      {"loss", metrics.loss},
                      {"grad_norm", metrics.gradient_norm},
                      {"lr", metrics.lr},
                      {"epoch", metrics.epoch},
                      {"tokens", metrics.tokens},
                      {"world_size", metrics.world_size},
                      {"step_seconds", metrics.seconds},
                      {"tokens_per_second", metrics.tokens_per_second},
                      {"time", metrics.time}};
  if (metrics.routing) {
    line["aux_loss"] = metrics.routing->aux_loss;
    line["max_expert_load"] = metrics.routing->max_expert_load;
    line["min_expert_load"] = metrics.routing->min_expert_load;
  }
  if (metrics.validation_loss) line["validation_loss"] = *metrics.validation_loss;
  if (!metrics.validation_losses.empty()) line["validation_losses"] = metrics.validation_losses;
  unwritten_ += line.dump() + "\n";
  const bool was_refused = unwritten_.find('\n') + 1 < unwritten_.size();
  try {
    flush();
  } catch (const FileError& error) {
    if (!was_refused) log::warning("keeping metrics in memory for now: {}", error.what());
  }
  return line;
}

void MetricsFile::flush() {
  if (unwritten_.empty()) return;
  restore_if_deleted();
  append_whole(file_, unwritten_);
  unwritten_.clear();
}

// The open file still has every line.
void MetricsFile::restore_if_deleted() {
  if (struct stat status{}; fstat(file_.fd(), &status) != 0 || status.st_nlink > 0) return;
  write_file_atomically(file_.path(), file_.read_at(0, file_.size()));
  dup3(File(file_.path(), O_RDWR | O_APPEND).fd(), file_.fd(),
       O_CLOEXEC);  // another thread may be syncing it
}

void RecentSteps::add(const StepMetrics& metrics) {
  if (!steps_.empty() && steps_.back().step == metrics.step) steps_.pop_back();
  if (steps_.size() == kRecentSteps) steps_.pop_front();
  steps_.push_back(metrics);
}

void RecentSteps::complete_file(const fs::path& output) const {
  MetricsFile file(output);
  const StepMetrics last = file.last_found().value_or(StepMetrics());
  const auto first_missing = std::ranges::find_if(steps_, [&](const StepMetrics& each) {
    return std::pair(each.generation, each.step) > std::pair(last.generation, last.step);
  });
  if (first_missing == steps_.end()) return;
  for (auto each = first_missing; each != steps_.end(); ++each) file.append(*each);
  file.flush();
  file.sync();
}

void append_unwritten_metrics(const fs::path& output, const std::string& lines) {
  if (lines.empty()) return;
  File file(output / kMetricsName, O_RDWR | O_CREAT | O_APPEND);
  if (file.read_at(std::max<int64_t>(0, file.size() - std::ssize(lines)), std::ssize(lines)) != lines)
    append_whole(file, lines);
  file.sync();
}

}  // namespace tlcoord
