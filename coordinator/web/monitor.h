#pragma once

#include "coordinator/server/coordinator.h"
#include "coordinator/web/history.h"
#include "coordinator/web/sample.h"

namespace tlcoord {

// Samples each job at its monitoring.interval and when its state changes, and keeps its history beside its
// logs. Safe from any thread.
class Monitor {
 public:
  explicit Monitor(Coordinator& coordinator);

  // Of the jobs that are monitored, until a while after their end.
  std::vector<Sample> latest_samples();
  History history_of(const std::string& job);

 private:
  struct Watch {
    int64_t sequence = 0;
    Sample latest;
    Time sampled_at;
    History history;
    // Of the newest point, if it is this attempt's.
    std::optional<std::pair<int64_t, Time>> last_step;
    Time saved_at = Clock::now();
    bool is_saved = true;
  };

  void run(const std::stop_token& stop);
  std::vector<Sample> take_due_samples();
  void record(Sample sample);
  void save(bool all);
  History load(const std::string& job) const;
  fs::path path_of(const std::string& job) const {
    return coordinator_.logs().folder_of(job) / "history.json";
  }

  Coordinator& coordinator_;
  int64_t newest_job_ = 0;  // the sequence that it has looked up to
  std::mutex mutex_;        // only the thread changes the watches, so it reads them without this
  std::map<std::string, Watch> watches_;
  Time looked_at_queue_;
  std::jthread thread_;
};

}  // namespace tlcoord
