#pragma once

#include <cstdio>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "common/base/time.h"
#include "proto/control.proto.h"

namespace tlcoord {

inline const std::string kGapLine =
    "[tlcoord: output is missing here: it passed the limit on logs, or did not arrive]\n";

// Prints chunks of many ranks' logs, so that their lines stay whole.
class LogPrinter {
 public:
  struct Route {
    std::FILE* stream = nullptr;  // none: not shown
    // With a prefix, only what is safe on a terminal is printed. Without, the bytes pass as they are.
    std::string prefix;
  };

  // "[rank 3] ", all on standard output.
  static Route by_rank(const v1::LogChunk& chunk);

  explicit LogPrinter(std::function<Route(const v1::LogChunk&)> route = by_rank, bool shows_times = false)
      : route_(std::move(route)), shows_times_(shows_times) {}

  void print(const v1::LogChunk& chunk, bool after_gap);
  // Prints the lines that never ended.
  void finish();

 private:
  struct Source {
    Route route;
    std::string unfinished;
    Time drawn_at = Clock::now();
  };

  static void print_lines(Source& source);
  static void pass_through(Source& source);
  static void flush(Source& source);

  std::function<Route(const v1::LogChunk&)> route_;
  bool shows_times_;
  std::map<std::tuple<int, int, bool>, Source> sources_;
};

}  // namespace tlcoord
