#pragma once

#include "worker/channel/rank_channel.h"
#include "worker/keeper/code_watch.h"
#include "worker/keeper/output_relay.h"
#include "worker/keeper/ports.h"
#include "worker/keeper/progress_reader.h"
#include "worker/keeper/state_server.h"
#include "worker/keeper/stop_signals.h"
#include "worker/keeper/warm_restart.h"

namespace tlcoord {

// Kills and collects every process under this one.
void kill_descendants();

// Starts one rank of a user's program, watches it, and stops it.
class Keeper {
 public:
  Keeper(RankChannel& worker, v1::RankStart start);

  v1::ProgramEnd run();

 private:
  // Returns false if the keeper is dismissed instead of being given a rank.
  bool wait_as_spare();
  void take_rank(v1::RankStart start);
  std::optional<HostPort> meet_other_nodes();
  void require_reachable(const std::vector<std::string>& address_and_name) const;
  Launch launch_for(const HostPort& master) const;
  void start_program(const HostPort& master);
  bool must_wait() const;
  void watch_program();
  void wait_for_news(int timeout_ms);
  void obey(const v1::ToRank& order);
  void stop(const v1::Stop& order);
  void log_last_stack();
  void relay_output();
  void report_progress();
  void report_surroundings();
  void read_events();
  void ask_for_spare();
  void notify(const std::string& notice);

  // Only the worker decides when to stop, even if a service manager signals every process.
  SignalQueue signals_{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGPIPE};
  RankChannel& worker_;
  v1::RankStart start_;
  std::vector<Descriptor> snapshot_files_;
  RankFolder folder_;
  ProgressReader progress_{folder_};
  LineReader events_{folder_.events()};
  std::optional<Beacon> beacon_;
  std::shared_ptr<StateServer> state_server_;

  std::optional<SparePython> spare_;  // that this keeper has started, until it runs the script
  std::optional<File> imports_;       // if the program can be given a spare
  std::optional<CodeWatch> code_;
  Time measured_at_;
  bool has_asked_for_spare_ = false;

  pid_t program_ = 0;
  Time started_at_;
  std::optional<Time> ended_at_;
  OutputRelay output_{STDOUT_FILENO};
  OutputRelay errors_{STDERR_FILENO};
  bool has_told_of_loss_ = false;
  StopSignals stop_signals_;
  bool has_signalled_ = false;
  v1::ProgramEnd end_;
};

}  // namespace tlcoord
