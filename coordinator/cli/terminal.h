#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>

#include "common/base/time.h"

namespace tlcoord {

inline constexpr const char* kClearLine = "\r\x1B[K";
inline constexpr const char* kLineUp = "\x1B[A";

bool can_redraw(std::FILE* stream);

// One line that fits the terminal: a bar if there is space and `total` is positive, then `text`.
std::string with_bar(std::FILE* stream, const std::string& text, int64_t done, int64_t total);

// Says what is going on, in one line of standard error if that is a terminal.
class ActivityLine {
 public:
  ActivityLine() = default;
  ActivityLine(const ActivityLine&) = delete;
  ActivityLine& operator=(const ActivityLine&) = delete;
  ~ActivityLine() { clear(); }

  void show(const std::string& activity);
  void clear();

 private:
  bool is_terminal_ = can_redraw(stderr);
  Time start_ = Clock::now();
  std::optional<Time> drawn_at_;
};

}  // namespace tlcoord
