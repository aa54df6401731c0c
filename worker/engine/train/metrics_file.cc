#include "worker/engine/train/metrics_file.h"

#include <chrono>

#include "common/base/json.h"

namespace tlcoord {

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
  file_.write(line.dump() + "\n");
}

}  // namespace tlcoord
