#pragma once

#include <optional>

#include <map>

#include <deque>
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
  // Of the attempt that took the step.
  int attempt = 0;
  int64_t generation = 0;
  int world_size = 0;
  double time = 0;  // Unix time
};

// metrics.jsonl, which rank 0 appends to.
class MetricsFile {
 public:
  explicit MetricsFile(const fs::path& output);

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
};

// The metrics of a rank's latest steps. Every rank keeps them, since rank 0 can die between a step and its
// line, and its node can take the unsynced lines with it.
class RecentSteps {
 public:
  // It replaces an earlier entry of the same step.
  void add(const StepMetrics& metrics);
  void clear() { steps_.clear(); }
  // Appends the lines that come after the last one in metrics.jsonl.
  void complete_file(const fs::path& output) const;

 private:
  std::deque<StepMetrics> steps_;
};

std::optional<StepMetrics> read_last_metrics(const fs::path& output);

// Adds the lines that an attempt could not write, unless that is done already.
void append_unwritten_metrics(const fs::path& output, const std::string& lines);

}  // namespace tlcoord
