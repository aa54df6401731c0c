#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/time.h"
#include "proto/control.proto.h"
#include "proto/snapshot.proto.h"
#include "proto/stacks.proto.h"
#include "worker/core/activity.h"
#include "worker/core/errands.h"
#include "worker/core/rank_key.h"
#include "worker/core/sessions.h"
#include "worker/core/spares.h"
#include "worker/core/survivors.h"

namespace tlcoord {

// What the daemon must do next.
struct NodeEffects {
  std::optional<std::vector<v1::SnapshotLease>> keep_snapshots;  // and free the rest
  std::vector<SpareKey> dismiss_spares;
  std::vector<SpareKey> kill_survivors;
  std::vector<v1::RankStart> start;  // in the rank's survivor, or else in its spare, if it still has one
  std::vector<v1::RankStart> start_spares;
  std::vector<std::pair<RankKey, v1::Stop>> stop;
  std::vector<std::pair<RankKey, int>> pass_on;  // a user's signal
  std::vector<std::pair<RankKey, v1::ToRank>> send;
  std::vector<v1::Errand> start_errands;
  std::vector<AttemptKey> kill_errands;
  std::vector<v1::SessionOrders> start_sessions;
  std::vector<int64_t> end_sessions;  // after those have started
  // Uploaded jobs' folders can go if they are of this cluster, and of a job with a lower number.
  std::optional<std::pair<std::string, int64_t>> remove_folders_before;
  std::vector<std::string> log;
  std::optional<v1::WorkerReport> report;
  bool reconnect = false;
};

// Every decision of a worker, with no socket, thread, clock or disk. Events only record facts; `decide`
// compares them with the coordinator's assignment.
class Node {
 public:
  Node(v1::NodeInfo info, Milliseconds orphan_timeout, Time now, int64_t spare_memory_bytes = INT64_MAX);

  void inherit(v1::WorkerReport predecessor) { predecessor_ = std::move(predecessor); }
  void connected() { must_report_ = true; }
  void assigned(v1::Assignment assignment, Time now);
  void started(const RankKey& key, int pid);
  void heard(const RankKey& key, const v1::FromRank& message);
  void exited(const RankKey& key, v1::RankExit exit);
  void saw_suspension(const RankKey& key, bool is_suspended) {
    rank_at(key).clock.set_suspended(is_suspended);
  }
  void saw_memory(const RankKey& key, int64_t bytes) { rank_at(key).report.set_resident_bytes(bytes); }
  // For a rank with resources.memory, which is killed if it uses more than `limit_bytes`.
  void saw_memory_use(const RankKey& key, int64_t bytes, int64_t limit_bytes);
  void holds(std::vector<v1::SnapshotShard> snapshots);
  void session_ended(int64_t id, const std::optional<std::string>& error, Time now) {
    sessions_.ended(id, error, now);
  }
  void heard_from_errand(const AttemptKey& key, const v1::ErrandReport& news);
  void errand_exited(const AttemptKey& key, const std::string& how);
  void heard_from_spare(const SpareKey& key, const v1::FromRank& message);
  void saw_spare_memory(const SpareKey& key, int64_t bytes);
  void spare_exited(const SpareKey& key) { spares_.exited(key); }
  // The rank has left its attempt, and `exit` has its `survivor`. Returns its key as a survivor, or nothing
  // if it is being killed already, and so remains a rank until it exits.
  std::optional<SpareKey> survived(const RankKey& key, v1::RankExit exit);
  void survivor_exited(const SpareKey& key) { survivors_.exited(key); }
  // Stops every rank gracefully, and starts no more.
  void leave();
  // Takes no new work, and shuts down once every job here is restartable.
  void leave_when_free();

  NodeEffects decide(Time now);
  v1::WorkerReport report() const;

  // The latest time at which to call `decide` again.
  Time next_decision() const { return next_decision_; }
  const v1::NodeInfo& info() const { return info_; }
  bool has_live_ranks() const;
  bool is_leaving() const { return info_.leaving(); }
  // Whether a job may still need the snapshots here, to save them or to resume from them.
  bool holds_needed_snapshots(Time now) const;
  // Whether an uploaded job may yet fetch its files from here.
  bool holds_needed_files(Time now) const { return has_needed_files_ && is_in_touch(now); }
  // Whether the coordinator has yet to close an attempt that was here.
  bool has_attempts() const { return !attempts_.empty(); }
  bool is_in_touch(Time now) const { return !cluster_.empty() && now - last_assigned_ <= heartbeat_timeout_; }

 private:
  struct Rank {
    v1::RankReport report;
    std::optional<v1::ExitReason> exit_reason;
    std::vector<std::string> wants;
    v1::Stop stop_sent;
    bool is_over_memory = false;
    bool is_told_to_abort = false;
    bool has_asked_for_spare = false;
    int64_t stack_round_sent = 0;
    v1::RankStack stack;
    ActivityClock clock;
  };
  struct Attempt {
    v1::AttemptAssignment assignment;
    bool is_assigned = true;
    bool is_started = false;
    bool is_orphaned = false;
    bool is_unknown = false;            // the coordinator has no record of it, as after a restore
    std::optional<Time> held_up_since;  // by a survivor that has been killed
    Time started_at;
    std::optional<Time> kill_at;
    std::optional<Time> abort_deadline;
    int signals_passed_on = 0;
    bool is_paused = false;  // by a user's signal, so its ranks' clocks stand still too
    std::map<int, Rank> ranks;
    std::map<std::string, std::string> puts;
    std::vector<std::string> notices;

    void add_notice(const std::string& notice);
    bool has_live_ranks() const;
    Milliseconds idle_time() const;
  };

  Rank& rank_at(const RankKey& key) { return attempts_.at(key.attempt).ranks.at(key.rank); }
  bool is_news(const v1::Assignment& assignment, Time now) const;
  void pass_time(Time now);
  v1::Goal goal_of(const Attempt& attempt) const;
  void note_progress(Attempt& attempt, Rank& rank, const v1::Progress& progress);

  v1::RankStart start_of(const v1::AttemptAssignment& assignment, int rank) const;
  static void ask_for_stacks(const AttemptKey& key, Attempt& attempt, NodeEffects& effects);
  void start_when_ready(const AttemptKey& key, Attempt& attempt, v1::Goal goal, Time now,
                        NodeEffects& effects);
  void start(Attempt& attempt, v1::Goal goal, const std::string& problem, NodeEffects& effects);
  static void kill(const RankKey& key, Rank& rank, NodeEffects& effects);
  static void enforce_memory_limit(const AttemptKey& key, Attempt& attempt, NodeEffects& effects);
  void stop(const AttemptKey& key, Attempt& attempt, v1::Goal goal, Time now, NodeEffects& effects);
  static void pass_on_signals(const AttemptKey& key, Attempt& attempt, NodeEffects& effects);
  void answer_rendezvous(const AttemptKey& key, Attempt& attempt, NodeEffects& effects);
  void keep_in_touch(Time now, NodeEffects& effects);

  // Spares and survivors, in node_warm_restart.cc.
  v1::RankStart start_of_spare(const Attempt& attempt, int rank) const;
  void ask_for_python_spare(const RankKey& key, const std::string& imports_file);
  void ask_for_engine_spares(Attempt& attempt, Time now);
  bool may_have_survivors(const Attempt& attempt) const;
  void abort(const AttemptKey& key, Attempt& attempt, Time now, NodeEffects& effects);
  bool make_way_for(Attempt& attempt, Time now);
  void decide_on_warm_processes(Time now, NodeEffects& effects);
  void notify_job(const std::string& job, const std::string& notice);

  v1::NodeInfo info_;
  std::optional<v1::WorkerReport> predecessor_;
  Milliseconds orphan_timeout_;
  std::string cluster_;
  int64_t term_ = 0;
  std::tuple<int64_t, int64_t, int64_t> newest_assignment_;  // its `answers`, term and sequence
  int64_t reports_ = 0;
  Milliseconds heartbeat_interval_{1000};
  Milliseconds heartbeat_timeout_{5000};
  Milliseconds progress_interval_ = heartbeat_interval_;
  std::map<AttemptKey, Attempt> attempts_;
  std::set<AttemptKey> started_once_;  // attempts of jobs that are not restartable
  Errands errands_;
  Sessions sessions_;
  int64_t oldest_kept_job_ = 0;
  bool has_new_oldest_job_ = false;
  Spares spares_;
  Survivors survivors_;
  std::set<std::string> jobs_with_spares_;
  std::vector<std::string> log_;
  bool has_needed_lease_ = false;
  bool has_needed_files_ = false;
  int64_t first_report_awaiting_restart_ = 0;
  std::optional<std::vector<v1::SnapshotLease>> new_leases_;
  std::vector<v1::SnapshotShard> snapshots_;

  Time last_assigned_;
  Time last_reconnect_;
  Time last_reported_;
  Time last_decided_;
  Time next_decision_;
  bool must_report_ = true;
  bool has_new_progress_ = false;
};

}  // namespace tlcoord
