#pragma once

#include <optional>
#include <string>
#include <vector>

#include <memory>
#include "common/base/error.h"
#include "common/base/time.h"
#include "common/spec/job_check.h"
#include "coordinator/core/effects.h"
#include "coordinator/core/host_memory.h"
#include "coordinator/core/rendezvous.h"
#include "coordinator/core/stack_rounds.h"
#include "proto/snapshot.proto.h"
#include "proto/stacks.proto.h"
#include "proto/state.proto.h"

namespace tlcoord {

std::string job_id(int64_t sequence);        // "job-12"
int64_t sequence_of(const std::string& id);  // 0 if it is no id

inline bool is_final(v1::JobState state) {
  return state == v1::JOB_STATE_SUCCEEDED || state == v1::JOB_STATE_FAILED ||
         state == v1::JOB_STATE_CANCELLED;
}

// Removes the job's environment and snapshot key. They are secret, and a job that has ended needs neither.
void forget_secrets(v1::JobRecord& record);

// Where and from what an attempt starts.
struct AttemptStart {
  Placement placement;
  std::vector<v1::ShardLocation> resume_from;
  std::string snapshot_key;  // for a job that has none yet
};

// A failure in one line.
std::string headline(const v1::Failure& failure);
// Its detail, without the end of the rank's log.
std::string without_log(const v1::Failure& failure);

// One job's life: its attempts, and what follows when each ends. A final state never changes.
class Job {
 public:
  Job(v1::JobRecord record, Time now);

  const v1::JobRecord& record() const { return record_; }
  const v1::Job& spec() const { return record_.job(); }
  const Task& task() const { return task_of(spec()); }
  std::string id() const { return job_id(record_.sequence()); }

  bool is_over() const { return is_final(record_.state()); }
  bool holds_slots() const { return record_.has_attempt() && !record_.attempt().over(); }
  bool is_waiting() const { return !is_over() && !holds_slots(); }
  bool is_ending() const { return is_over() || record_.has_ending(); }
  bool needs_config() const;
  bool is_stopping() const { return holds_slots() && record_.attempt().goal() != v1::GOAL_RUN; }
  bool is_engaged() const { return !is_over() && (record_.has_attempt() || record_.has_errand()); }
  bool has_ranks_on(const std::string& node) const { return allocation_by_node_.contains(node); }
  // Null unless this process of the node's worker runs ranks of the current attempt.
  const v1::Allocation* live_allocation_on(const v1::NodeInfo& node) const;

  // Its time in the queue, in job_queueing.cc. Jobs of the same shape fit in the same places.
  const std::string& shape();
  void wait(const std::string& reason) { record_.set_reason(reason); }
  void wait_like(const Job& other);
  void note_first_in_line(Time now, Effects& effects);
  void note_queue_position(int position) { queue_position_ = position; }
  void note_holders(std::vector<v1::Holder> holders);
  int queue_position() const { return is_waiting() && !is_ending() ? queue_position_ : 0; }
  std::vector<v1::Holder> holders() const;
  // Takes the jobs that have succeeded off those that it waits for, and cancels it if one has not.
  void follow_awaited_jobs(const std::map<int64_t, Job>& jobs, Effects& effects);
  void preempt(const Job& other, bool only_shrinks, Time now, Effects& effects);

  // The folders of an uploaded job, in job_files.cc. Each node rank has one, whose files follow it to another
  // node. The folder that `node` must copy before its ranks start, or null.
  const v1::JobFolder* folder_to_fetch(const std::string& node) const;
  // Goes on without a folder whose node is lost. It stays on record for `tlcoord download`.
  void strand_folder(int node_rank, Effects& effects);
  int node_rank_of(const std::string& node) const { return allocation_by_node_.at(node); }

  // Planning, in job_planning.cc. `capacity_version` changes whenever the idle capacities do.
  void ask_for_plan(const std::vector<Capacity>& idle, int64_t capacity_version, Effects& effects);
  void ask_for_size(int size, Effects& effects);
  void take_plan(const PlanResult& result, Effects& effects);
  bool is_being_planned() const { return planning_.is_pending; }
  const std::string& planning_problem() const { return planning_.problem; }
  const PlansBySize& plans_by_size() const { return planning_.by_size; }

  // The prepare and save steps, in job_errands.cc.
  bool needs_preparation() const { return task().has_model && !record_.has_preparation(); }
  void begin_prepare(const v1::NodeInfo& node, const std::string& key, Effects& effects);
  // `snapshot` has one holder for each of its model shards, or is empty.
  void begin_save(const v1::NodeInfo& node, const v1::SnapshotOrders& snapshot, Effects& effects);
  // Returns whether the job has moved on.
  bool observe_errand(const v1::NodeInfo& node, const v1::ErrandReport& report, Time now, Effects& effects);
  void end_without_save_step(Effects& effects);

  void start(const AttemptStart& start, Time now, Effects& effects);
  // `stop_signal` is for a program; 0 stands for SIGTERM.
  void cancel(const std::string& by, int stop_signal, Effects& effects);
  // Throws an InputError unless the job is running.
  void signal(const v1::SignalRequest& request, Effects& effects);
  void add_launcher(const v1::SubmitRequest& request, Effects& effects);
  void note_finish(Time now, Effects& effects);

  // Attempts that fail in a row with no progress wait longer and longer.
  bool is_backing_off(Time now) const { return unix_ms(now) < record_.not_before_ms(); }

  // Each of these may end the attempt, which frees its slots.
  void observe(const v1::NodeInfo& node, const v1::AttemptReport& report, Time now, Effects& effects);
  void lose_node(const std::string& node, const std::string& reason, Time now, Effects& effects);
  void tick(Time now, Milliseconds heartbeat_timeout, Effects& effects);

  // Stacks, in job_stalls.cc. Asking returns the round to wait for, or 0 if there is nothing to wait for.
  int64_t ask_for_stacks(Time now, Effects& effects);
  bool has_stacks_of(int64_t round) const { return !holds_slots() || stack_rounds_.latest_round() >= round; }
  // Throws an InputError if there is nothing to show.
  v1::StackReport stack_report() const;

  // The failure that ended the last attempt, or null if it has been returned before.
  const v1::Failure* take_new_failure(Effects& effects);
  // Where the failures in a row that ended its latest attempts began, newest first.
  std::vector<std::string> nodes_to_avoid() const;
  // The last attempt's allocations, if it has survivors that should get their own ranks again.
  std::vector<v1::Allocation> places_to_keep() const;
  // Tells the job, and moves it if it can be moved and uses what was set aside.
  void note_fault(const v1::NodeRecord& node, bool has_failed_there, Effects& effects);

  // Stops the attempt gracefully, so that it restarts elsewhere without counting against max_restarts. A job
  // that is not restartable fails. `why` completes the sentence "stopping, since ...".
  void move(const std::string& why, Effects& effects);
  // The same, if it has ranks on this node.
  void leave_node(const v1::NodeInfo& node, const std::string& why, Effects& effects);

  // For a coordinator that was restored from a backup, and so may not know all that has happened.
  void note_unknown_attempt(int number) { least_next_attempt_ = std::max(least_next_attempt_, number + 1); }
  void fail_if_it_may_have_run(Effects& effects);

  // Adds this job's part, if any, to what the node should be doing.
  void assign(const v1::NodeInfo& node, v1::Assignment& assignment) const;
  v1::SnapshotLease snapshot_lease(const std::string& cluster) const;
  // Whether the node should keep the job's spares and survivors.
  bool keeps_spares_on(const v1::NodeRecord& node) const;

 private:
  // Not stored: it is worked out again after the coordinator restarts.
  struct Planning {
    int serial = 0;
    bool is_pending = false;
    bool is_checked = false;        // some cluster could run the job
    int64_t capacity_version = -1;  // of the latest request
    std::string problem;            // why the job did not fit at that version
    PlansBySize by_size;
  };

  // Why a program will be stopped once its stacks have been taken.
  struct PendingStop {
    enum Kind { kStall, kPeersTimedOut, kTimeLimit } kind = kStall;
    v1::Failure failure;
  };

  void watch_for_stall(Time now, Milliseconds heartbeat_timeout, Effects& effects);
  void look_at_idle_program(Time now, Effects& effects);
  void begin_stack_round(bool is_routine, Time now, Effects& effects);
  void end_stack_round_if_done(Time now, Effects& effects);
  void record_stacks();
  void take_stacks_and_stop(PendingStop stop, Time now, Effects& effects);
  void stop_with_stacks(const PendingStop& stop, Time now, Effects& effects);
  void stop_for_time_limit(Effects& effects);

  void refuse(const JobError& error, Effects& effects);
  void take_preparation(const v1::Preparation& preparation, Effects& effects);
  void finish_prepare(const v1::ErrandResult& result, Effects& effects);
  void finish_save(const v1::ErrandRecord& errand, const v1::ErrandResult& result, Time now,
                   Effects& effects);
  void drop_errand(Effects& effects);
  void wait_for_storage(const std::string& problem, Effects& effects);
  std::vector<std::string> log_lines() const;
  // A training job that has had an attempt goes through its save step first.
  void end(v1::JobState state, const std::string& reason, Effects& effects);
  void enter_ending(std::optional<int64_t> checkpoint_step, const std::string& loss, Effects& effects);
  void keep_exit_reasons();

  // With the paths that an uploaded job has in that folder.
  v1::Job spec_in(const v1::NodeInfo& node, const std::string& folder_name) const;
  std::string folder_name_for(const std::string& node) const;
  void note_folder(int node_rank, const std::string& node, const std::string& name, Effects& effects);
  void choose_folder_for_save(const std::string& node, Effects& effects);
  void note_code(const v1::CodeVersion& code, Effects& effects);
  void add_notice(const std::string& notice);
  void observe_rank(const v1::RankReport& report, Time now, Effects& effects);
  void note_end(int rank, Time now, Effects& effects);
  void set_goal(v1::Goal goal, const std::string& reason, Effects& effects);
  void conclude_if_ended(Time now, Effects& effects);
  void stop_after_failure(const std::string& reason, Effects& effects);
  void stop_for_stall(const v1::Failure& stall, Time now, Effects& effects);
  void note_trouble(Time now);
  void add_failure(const v1::Failure& root, Time now, Effects& effects);
  bool has_recovered() const;
  void note_recovery(Time now, Effects& effects);
  void back_off(Time now);
  bool passes_time_limit(int64_t run_ms) const {
    return spec().time_limit_ms() > 0 && run_ms >= spec().time_limit_ms();
  }
  void index_allocations();
  void follow_failure(Time now, Effects& effects);
  void enter(v1::JobState state, const std::string& reason, Effects& effects);
  void tell_nodes(Effects& effects) const;

  v1::JobRecord record_;
  RendezvousStore rendezvous_;
  StackRounds stack_rounds_;
  std::optional<PendingStop> stop_after_stacks_;
  std::map<std::string, int> allocation_by_node_;
  Time progress_stored_;
  Planning planning_;
  int refused_saves_ = 0;  // in a row
  int least_next_attempt_ = 0;
  std::string shape_;
  int queue_position_ = 0;
  std::shared_ptr<const std::vector<v1::Holder>> holders_;
};

// `jobs` is keyed by sequence. Null if no job has this id.
const Job* find_job_in(const std::map<int64_t, Job>& jobs, const std::string& id);

}  // namespace tlcoord
