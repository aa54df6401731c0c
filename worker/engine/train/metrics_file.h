#pragma once

#include <optional>

#include <map>

#include "common/base/files.h"
#include "common/base/json.h"
#include "worker/engine/runtime/routing_stats.h"

namespace tlcoord {

struct StepMetrics {
  int64_t step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double lr = 0;
  double seconds = 0;
  double tokens_per_second = 0;
  std::optional<double> validation_loss;            // over all validation sets
  std::map<std::string, double> validation_losses;  // of each named set
  double epoch = 0;                                 // how many are done
  int64_t tokens = 0;                               // trained on so far
  std::optional<RoutingStats> routing{};
};

// metrics.jsonl, which rank 0 appends to.
class MetricsFile {
 public:
  MetricsFile(const fs::path& output, int attempt, int64_t generation, int world_size);

  // What an earlier attempt wrote last.
  const std::optional<StepMetrics>& last_found() const { return last_found_; }

  // Returns the line. One that the disk refuses is kept for the next call.
  Json append(const StepMetrics& metrics);
  // Throws a FileError unless every line is written.
  void flush();
  const std::string& unwritten() const { return unwritten_; }
  // Puts what is written on disk. Any thread may call it.
  void sync() { file_.sync(); }

 private:
  void restore_if_deleted();

  File file_;
  std::string unwritten_;
  std::optional<StepMetrics> last_found_;
  int attempt_;
  int64_t generation_;
  int world_size_;
};

std::optional<StepMetrics> read_last_metrics(const fs::path& output);

// Adds the lines that an attempt could not write, unless that is done already.
void append_unwritten_metrics(const fs::path& output, const std::string& lines);

}  // namespace tlcoord
