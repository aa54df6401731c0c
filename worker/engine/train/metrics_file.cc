#include "worker/engine/train/metrics_file.h"

#include <chrono>

#include "common/base/json.h"
#include "common/base/log.h"

namespace tlcoord {
namespace {

std::optional<StepMetrics> parse_line(std::string_view text) {
  try {
    const Json line = Json::parse(text);
    StepMetrics metrics{line.at("step"), line.at("loss"),         line.at("grad_norm"),
                        line.at("lr"),   line.at("step_seconds"), line.at("tokens_per_second")};
    if (line.contains("validation_loss")) metrics.validation_loss = line["validation_loss"].get<double>();
    return metrics;
  } catch (const Json::exception&) {
    return std::nullopt;  // the file is the user's to edit
  }
}

}  // namespace

MetricsFile::MetricsFile(const fs::path& output, int attempt, int64_t generation, int world_size)
    : file_(output / "metrics.jsonl", O_RDWR | O_CREAT | O_APPEND),
      attempt_(attempt),
      generation_(generation),
      world_size_(world_size) {
  // A full disk or a power cut can leave half a line.
  constexpr int64_t kTailBytes = 1 << 20;
  const int64_t tail_begin = std::max<int64_t>(0, file_.size() - kTailBytes);
  const std::string tail = file_.read_at(tail_begin, kTailBytes);
  const size_t whole = tail.rfind('\n') + 1;
  if (whole < tail.size()) file_.truncate(tail_begin + static_cast<int64_t>(whole));
  if (whole > 1)
    last_found_ = parse_line(std::string_view(tail).substr(0, whole).substr(tail.rfind('\n', whole - 2) + 1));
}

void MetricsFile::append(const StepMetrics& metrics) {
  OrderedJson line = {
      {"step", metrics.step},
      {"attempt", attempt_},
      {"generation", generation_},
      {"loss", metrics.loss},
      {"grad_norm", metrics.gradient_norm},
      {"lr", metrics.lr},
      {"world_size", world_size_},
      {"step_seconds", metrics.seconds},
      {"tokens_per_second", metrics.tokens_per_second},
      {"time", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count()}};
  if (metrics.validation_loss) line["validation_loss"] = *metrics.validation_loss;
  unwritten_ += line.dump() + "\n";
  const bool was_refused = unwritten_.find('\n') + 1 < unwritten_.size();
  try {
    flush();
  } catch (const FileError& error) {
    if (!was_refused) log::warning("keeping metrics in memory for now: {}", error.what());
  }
}

void MetricsFile::flush() {
  const int64_t whole_lines_end = file_.size();
  try {
    file_.write(unwritten_);
  } catch (const FileError&) {
    if (file_.size() > whole_lines_end) file_.truncate(whole_lines_end);
    throw;
  }
  unwritten_.clear();
}

}  // namespace tlcoord
