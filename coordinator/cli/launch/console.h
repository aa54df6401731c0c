#pragma once

#include <set>

#include "common/base/files.h"
#include "coordinator/cli/launch/flags.h"
#include "coordinator/cli/log_printer.h"

namespace tlcoord {

// Where torchrun's flags send the ranks' output.
class Console {
 public:
  Console(const LaunchFlags& flags, int ranks_per_node);

  // For ${hostname}. Without it, every rank is on this machine.
  void find_hosts_with(std::function<std::string(int rank)> host_of) { host_of_ = std::move(host_of); }
  void print(const v1::LogChunk& chunk, bool after_gap);
  void finish() { printer_.finish(); }

 private:
  // --tee's or --redirects' value.
  class Streams {
   public:
    Streams(const LaunchFlags& flags, const std::string& name);
    bool has(int local_rank, bool is_stderr) const;

   private:
    int64_t for_all_ = 0;
    std::map<int64_t, int64_t> by_rank_;
  };

  LogPrinter::Route route(const v1::LogChunk& chunk) const;
  void keep(const v1::LogChunk& chunk, bool after_gap);

  const LaunchFlags& flags_;
  int ranks_per_node_;
  Streams tee_;
  Streams redirects_;
  std::set<int64_t> shown_ranks_;  // empty: all
  std::function<std::string(int rank)> host_of_;
  fs::path folder_;
  bool has_told_of_gap_ = false;
  LogPrinter printer_{std::bind_front(&Console::route, this)};
};

}  // namespace tlcoord
