#pragma once

#include <cstdio>
#include <optional>
#include <string>

#include "common/base/error.h"
#include "common/base/time.h"
#include "proto/control.proto.h"

namespace tlcoord {

// Follows a job: a bar on a terminal, plain lines elsewhere. Notices and failures go to standard error.
class ProgressDisplay {
 public:
  explicit ProgressDisplay(std::FILE* stream);

  void update(const v1::JobStatus& status);

  // Says how the job ended, and returns the exit status for it.
  ExitStatus finish(const v1::JobStatus& status);

 private:
  void show_news(const v1::JobStatus& status);
  void draw_bar(const v1::JobStatus& status);
  void print_line(const v1::JobStatus& status);
  void clear_bar();

  std::FILE* stream_;
  bool is_terminal_;
  size_t lines_drawn_ = 0;
  int notices_shown_ = 0;
  int failures_shown_ = 0;
  int64_t validation_shown_ = 0;  // its step
  std::string last_line_;
  std::optional<Time> last_count_at_;  // of the last line, if that was about steps or a download
};

}  // namespace tlcoord
