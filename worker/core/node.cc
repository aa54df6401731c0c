#include "worker/core/node.h"

#include <algorithm>
#include <csignal>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/spec/job_check.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxNotices = 100;
// With `grace_period: auto`, the coordinator normally detects a stalled stop. This limit applies while the
// coordinator is unreachable.
constexpr Milliseconds kLongestIdleStop = std::chrono::hours(1);

}  // namespace

Node::Node(v1::NodeInfo info, Milliseconds orphan_timeout, Time now, int64_t spare_memory_bytes)
    : info_(std::move(info)),
      orphan_timeout_(orphan_timeout),
      spares_(spare_memory_bytes),
      last_assigned_(now),
      last_reconnect_(now),
      last_reported_(now),
      last_decided_(now),
      next_decision_(now) {}

bool Node::is_news(const v1::Assignment& assignment, Time now) const {
  if (assignment.incarnation() != info_.incarnation()) return false;
  if (assignment.cluster() != cluster_) return true;
  // Ignore an earlier term only while the coordinator of the later term is still heard from, since a
  // coordinator that was restored from a backup also has an earlier term.
  if (assignment.term() < term_ && now - last_assigned_ < heartbeat_timeout_) return false;
  return std::tuple(assignment.answers(), assignment.term(), assignment.sequence()) > newest_assignment_;
}

void Node::assigned(v1::Assignment assignment, Time now) {
  if (!is_news(assignment, now)) return;
  newest_assignment_ = {assignment.answers(), assignment.term(), assignment.sequence()};
  new_leases_.emplace(assignment.snapshot_leases().begin(), assignment.snapshot_leases().end());
  cluster_ = assignment.cluster();
  term_ = assignment.term();
  heartbeat_interval_ = Milliseconds(assignment.heartbeat_interval_ms());
  heartbeat_timeout_ = Milliseconds(assignment.heartbeat_timeout_ms());
  progress_interval_ = Milliseconds(assignment.progress_interval_ms());
  has_new_oldest_job_ |= std::exchange(oldest_kept_job_, assignment.oldest_kept_job()) != oldest_kept_job_;
  last_assigned_ = now;
  predecessor_.reset();

  for (auto& [key, attempt] : attempts_) attempt.is_assigned = false;
  for (v1::AttemptAssignment& part : *assignment.mutable_attempts()) {
    Attempt& attempt = attempts_[AttemptKey::of(part.id())];
    attempt.assignment = std::move(part);
    attempt.is_assigned = true;
  }
  for (const v1::AttemptId& id : assignment.unknown_attempts()) {
    const auto found = attempts_.find(AttemptKey::of(id));
    if (found == attempts_.end() || std::exchange(found->second.is_unknown, true)) continue;
    log_.push_back(
        fmt::format("the coordinator has no record of attempt {} of {}, as after a restore from a "
                    "backup, so its ranks are told to save and stop",
                    id.number(), id.job()));
  }
  errands_.assign(assignment.errands());
  sessions_.assign(assignment.sessions());
  has_needed_files_ = assignment.has_needed_files();
  jobs_with_spares_ = {assignment.jobs_with_spares().begin(), assignment.jobs_with_spares().end()};
  has_needed_lease_ = std::ranges::any_of(assignment.snapshot_leases(), &v1::SnapshotLease::is_needed);
}

void Node::started(const RankKey& key, int pid) {
  rank_at(key).report.set_pid(pid);
  must_report_ = true;
}

void Node::heard(const RankKey& key, const v1::FromRank& message) {
  Attempt& attempt = attempts_.at(key.attempt);
  Rank& rank = rank_at(key);
  if (message.has_progress()) {
    note_progress(attempt, rank, message.progress());
  } else if (message.has_program_pid()) {
    rank.report.mutable_progress()->set_phase(v1::PHASE_STEP);
    started(key, message.program_pid());
  } else if (message.has_position()) {
    rank.clock.moved(message.position());
  } else if (message.has_rendezvous()) {
    attempt.puts.insert(message.rendezvous().puts().begin(), message.rendezvous().puts().end());
    rank.wants.assign(message.rendezvous().wants().begin(), message.rendezvous().wants().end());
    must_report_ = true;
  } else if (message.has_exit_reason()) {
    rank.exit_reason = message.exit_reason();
  } else if (message.has_stack()) {
    rank.stack = message.stack();
    must_report_ = true;
  } else if (message.has_imports_file()) {
    ask_for_python_spare(key, message.imports_file());
  } else if (message.has_code()) {
    *rank.report.mutable_code() = message.code();
  } else if (message.has_notice()) {
    attempt.add_notice(message.notice());
    must_report_ = true;
  }
}

void Node::note_progress(Attempt& attempt, Rank& rank, const v1::Progress& progress) {
  if (progress.phase() == v1::PHASE_START && !progress.summary().empty()) {
    // A download is no stall, but the rank has not begun yet.
    rank.clock.moved(v1::Position(rank.clock.activity().position()));
    *rank.report.mutable_progress() = progress;
    has_new_progress_ = true;
    return;
  }
  const v1::Progress& before = rank.report.progress();
  const bool has_begun = before.phase() == v1::PHASE_START;
  const bool is_first_step = !rank.clock.activity().has_reported() ||
                             (before.counters().steps() == 0 && progress.counters().steps() > 0);
  must_report_ |= has_begun || is_first_step || before.has_state() != progress.has_state();
  has_new_progress_ = true;
  if (progress.is_inferred()) {
    rank.clock.inferred_step();
  } else {
    rank.clock.progressed(before.phase());
  }
  *rank.report.mutable_progress() = progress;
  // The rank has completed a collective over all ranks, so no rank still needs the rendezvous values.
  if (has_begun && !task_of(attempt.assignment.job()).runs_user_program) attempt.puts.clear();
}

void Node::saw_memory_use(const RankKey& key, int64_t bytes, int64_t limit_bytes) {
  if (bytes > limit_bytes) rank_at(key).is_over_memory = true;
}

void Node::exited(const RankKey& key, v1::RankExit exit) {
  Rank& rank = rank_at(key);
  // For a user program, the keeper reports whether it was told to stop before it ended.
  if (!task_of(attempts_.at(key.attempt).assignment.job()).runs_user_program && !exit.has_survivor()) {
    exit.set_killed_by_worker(exit.signal() != 0 && rank.stop_sent.signal() != 0 &&
                              (exit.signal() == rank.stop_sent.signal() || exit.signal() == SIGTERM));
  }
  if (rank.exit_reason) *exit.mutable_exit_reason() = *rank.exit_reason;
  if (rank.is_over_memory) {
    exit.clear_exit_reason();
    exit.mutable_exit_reason()->set_message(
        fmt::format("out of memory (OOM): it was killed for using more than resources.memory, {}; raise that",
                    format_size(attempts_.at(key.attempt).assignment.job().resources().memory_bytes())));
  }
  sessions_.rank_exited(key);
  *rank.report.mutable_exit() = std::move(exit);
  rank.wants.clear();
  must_report_ = true;
}

void Node::heard_from_errand(const AttemptKey& key, const v1::ErrandReport& news) {
  errands_.heard(key, news);
  has_new_progress_ = true;
  must_report_ |= news.has_result() || !news.config_json().empty();
}

void Node::errand_exited(const AttemptKey& key, const std::string& how) {
  errands_.exited(key, how);
  must_report_ = true;
}

void Node::holds(std::vector<v1::SnapshotShard> snapshots) {
  snapshots_ = std::move(snapshots);
  has_new_progress_ = true;
}

void Node::leave() {
  info_.set_leaving(true);
  must_report_ = true;
}

void Node::leave_when_free() {
  if (info_.awaits_restart()) return;
  info_.set_awaits_restart(true);
  first_report_awaiting_restart_ = reports_ + 1;
  must_report_ = true;
}

// The coordinator marks the snapshots that it needs only after it has closed the attempt that took them.
// Until then, any of them may be needed.
bool Node::holds_needed_snapshots(Time now) const {
  const auto may_be_unsaved = [](const auto& entry) {
    const auto& ranks = entry.second.ranks;
    const bool has_saved =
        ranks.contains(0) && ranks.at(0).report.exit().exit_reason().kind() == v1::ExitReason::STOPPED;
    return entry.second.assignment.snapshots().takes_snapshots() && !has_saved;
  };
  return is_in_touch(now) && !snapshots_.empty() &&
         (has_needed_lease_ || std::ranges::any_of(attempts_, may_be_unsaved));
}

// Counts at most one heartbeat interval. A longer gap means that this worker was frozen, and perhaps its
// ranks too.
void Node::pass_time(Time now) {
  const auto passed = std::min<Clock::duration>(now - std::exchange(last_decided_, now), heartbeat_interval_);
  for (auto& [key, attempt] : attempts_) {
    for (auto& [number, rank] : attempt.ranks)
      rank.clock.pass(attempt.is_paused ? Clock::duration() : passed);
  }
  errands_.pass(passed);
}

NodeEffects Node::decide(Time now) {
  NodeEffects effects;
  pass_time(now);
  effects.keep_snapshots = std::exchange(new_leases_, std::nullopt);
  next_decision_ = last_assigned_ + orphan_timeout_ > now ? last_assigned_ + orphan_timeout_ : Time::max();
  for (const auto& [key, attempt] : attempts_) {
    if (!attempt.is_assigned) sessions_.stop_unpacking(key);
  }
  std::erase_if(attempts_, [](const auto& entry) {
    return !entry.second.is_assigned && !entry.second.has_live_ranks();
  });
  const auto is_irreplaceable = [](const auto& entry) {
    return !is_restartable(entry.second.assignment.job());
  };
  // Wait until the coordinator has heard that this worker wants to restart, since it may have assigned
  // another job meanwhile.
  const bool is_heard =
      std::get<0>(newest_assignment_) >= first_report_awaiting_restart_ || !is_in_touch(now);
  if (info_.awaits_restart() && !info_.leaving() && is_heard &&
      std::ranges::none_of(attempts_, is_irreplaceable))
    leave();
  // Ranks of an attempt that is no longer assigned hold their slots until they have exited.
  const bool slots_are_clear = std::all_of(attempts_.begin(), attempts_.end(),
                                           [](const auto& entry) { return entry.second.is_assigned; });
  for (auto& [key, attempt] : attempts_) {
    // Stopping a job that cannot start again would only lose its work.
    attempt.is_orphaned |=
        now - last_assigned_ >= orphan_timeout_ && is_restartable(attempt.assignment.job());
    const v1::Goal goal = goal_of(attempt);
    if (!attempt.is_started && (slots_are_clear || goal != v1::GOAL_RUN))
      start_when_ready(key, attempt, goal, now, effects);
    enforce_memory_limit(key, attempt, effects);
    if (goal == v1::GOAL_RUN) {
      ask_for_engine_spares(attempt, now);
    } else if (goal == v1::GOAL_KILL && may_have_survivors(attempt)) {
      abort(key, attempt, now, effects);
    } else {
      stop(key, attempt, goal, now, effects);
    }
    pass_on_signals(key, attempt, effects);
    answer_rendezvous(key, attempt, effects);
    ask_for_stacks(key, attempt, effects);
  }
  errands_.decide(effects.start_errands, effects.kill_errands);
  decide_on_warm_processes(now, effects);
  sessions_.decide(effects.start_sessions, effects.end_sessions);
  if (std::exchange(has_new_oldest_job_, false)) effects.remove_folders_before = {cluster_, oldest_kept_job_};
  effects.log = std::exchange(log_, {});
  keep_in_touch(now, effects);
  return effects;
}

v1::Goal Node::goal_of(const Attempt& attempt) const {
  if (!attempt.is_assigned) return attempt.is_unknown ? v1::GOAL_STOP : v1::GOAL_KILL;
  return std::max(attempt.assignment.goal(),
                  info_.leaving() || attempt.is_orphaned ? v1::GOAL_STOP : v1::GOAL_RUN);
}

void Node::start_when_ready(const AttemptKey& key, Attempt& attempt, v1::Goal goal, Time now,
                            NodeEffects& effects) {
  const std::optional<std::string> problem =
      goal == v1::GOAL_RUN ? sessions_.unpack_for(attempt.assignment, info_.name(), now) : "";
  if (!problem || (goal == v1::GOAL_RUN && !make_way_for(attempt, now))) return;
  sessions_.stop_unpacking(key);
  attempt.started_at = now;

  start(attempt, goal, *problem, effects);
}

void Node::kill(const RankKey& key, Rank& rank, NodeEffects& effects) {
  if (rank.report.has_exit() || rank.stop_sent.signal() == SIGKILL) return;
  rank.stop_sent.set_signal(SIGKILL);
  effects.stop.emplace_back(key, rank.stop_sent);
}

void Node::enforce_memory_limit(const AttemptKey& key, Attempt& attempt, NodeEffects& effects) {
  for (auto& [number, rank] : attempt.ranks) {
    if (rank.is_over_memory) kill({key, number}, rank, effects);
  }
}

void Node::start(Attempt& attempt, v1::Goal goal, const std::string& problem, NodeEffects& effects) {
  attempt.is_started = true;
  must_report_ = true;
  const v1::AttemptAssignment& assignment = attempt.assignment;
  // Never start a job that is not restartable twice, even if a coordinator that was restored from a backup
  // assigns it again.
  const bool has_run =
      !is_restartable(assignment.job()) && !started_once_.insert(AttemptKey::of(assignment.id())).second;
  for (int rank = assignment.first_rank(); rank < assignment.first_rank() + assignment.rank_count(); ++rank) {
    v1::RankReport& report = attempt.ranks[rank].report;
    report.set_rank(rank);
    if (has_run) {
      report.mutable_exit()->mutable_exit_reason()->set_message(
          "it has run already, and its outcome is not on record");
      continue;
    }
    if (goal != v1::GOAL_RUN) {
      report.mutable_exit()->set_killed_by_worker(true);
      survivors_.carry_over(start_of(assignment, rank));
      continue;
    }
    if (!problem.empty()) {
      report.mutable_exit()->mutable_exit_reason()->set_message("its upload could not be unpacked: " +
                                                                problem);
      continue;
    }
    effects.start.push_back(start_of(assignment, rank));
    if (!survivors_.use_for(effects.start.back())) spares_.use_for(effects.start.back());
  }
}

v1::RankStart Node::start_of(const v1::AttemptAssignment& assignment, int rank) const {
  v1::RankStart start;
  *start.mutable_attempt() = assignment.id();
  start.set_rank(rank);
  start.set_threads(assignment.threads_per_rank());
  start.set_node(info_.name());
  start.set_address(info_.address());
  *start.mutable_job() = assignment.job();
  *start.mutable_plan() = assignment.plan();
  start.set_local_rank(rank - assignment.first_rank());
  start.set_local_world_size(assignment.rank_count());
  start.set_node_rank(assignment.node_rank());
  start.set_node_count(assignment.node_count());
  *start.mutable_snapshots() = assignment.snapshots();
  *start.mutable_preparation() = assignment.preparation();
  *start.mutable_log_lines() = assignment.log_lines();
  for (const int id : assignment.gpu_ids()) {
    for (const v1::Gpu& gpu : info_.gpus()) {
      if (gpu.id() == id) start.add_gpus(gpu.selector());
    }
  }
  return start;
}

void Node::stop(const AttemptKey& key, Attempt& attempt, v1::Goal goal, Time now, NodeEffects& effects) {
  const v1::FaultTolerance& tolerance = attempt.assignment.job().fault_tolerance();
  attempt.is_paused = false;  // a stop comes with SIGCONT
  if (tolerance.is_grace_automatic()) {
    attempt.kill_at = now + kLongestIdleStop - (attempt.kill_at ? attempt.idle_time() : Milliseconds(0));
  } else if (!attempt.kill_at) {
    attempt.kill_at = now + Milliseconds(tolerance.grace_period_ms());
  }
  v1::Stop order;
  if (goal == v1::GOAL_KILL || now >= *attempt.kill_at) {
    order.set_signal(SIGKILL);
  } else {
    order.set_signal(attempt.assignment.stop_signal() != 0 ? attempt.assignment.stop_signal() : SIGTERM);
    order.set_has_failed(attempt.assignment.has_failed());
    next_decision_ = std::min(next_decision_, *attempt.kill_at);
  }
  for (auto& [number, rank] : attempt.ranks) {
    const v1::Stop& sent = rank.stop_sent;
    const bool is_repeat = sent.signal() == order.signal() && sent.has_failed() == order.has_failed();
    if (rank.report.has_exit() || is_repeat || sent.signal() == SIGKILL) continue;
    rank.stop_sent = order;
    effects.stop.emplace_back(RankKey{key, number}, order);
  }
}

void Node::ask_for_stacks(const AttemptKey& key, Attempt& attempt, NodeEffects& effects) {
  const v1::StackRequest& request = attempt.assignment.stack_request();
  if (request.round() == 0) return;
  for (auto& [number, rank] : attempt.ranks) {
    if (rank.report.pid() == 0 || rank.report.has_exit() || rank.stack_round_sent == request.round())
      continue;
    rank.stack_round_sent = request.round();
    *effects.send.emplace_back(RankKey{key, number}, v1::ToRank()).second.mutable_stack_request() = request;
  }
}

void Node::pass_on_signals(const AttemptKey& key, Attempt& attempt, NodeEffects& effects) {
  for (; attempt.signals_passed_on < attempt.assignment.signals_size(); ++attempt.signals_passed_on) {
    const int signal = attempt.assignment.signals(attempt.signals_passed_on);
    if (signal == SIGSTOP || signal == SIGTSTP || signal == SIGCONT) attempt.is_paused = signal != SIGCONT;
    for (const auto& [number, rank] : attempt.ranks) {
      if (rank.report.pid() != 0 && !rank.report.has_exit())
        effects.pass_on.emplace_back(RankKey{key, number}, signal);
    }
  }
}

void Node::answer_rendezvous(const AttemptKey& key, Attempt& attempt, NodeEffects& effects) {
  const auto& values = attempt.assignment.rendezvous_values();
  for (auto& [number, rank] : attempt.ranks) {
    if (rank.wants.empty() || !std::all_of(rank.wants.begin(), rank.wants.end(),
                                           [&](const std::string& want) { return values.contains(want); }))
      continue;
    v1::ToRank& message = effects.send.emplace_back(RankKey{key, number}, v1::ToRank()).second;
    for (const std::string& want : std::exchange(rank.wants, {}))
      (*message.mutable_rendezvous()->mutable_values())[want] = values.at(want);
  }
}

void Node::keep_in_touch(Time now, NodeEffects& effects) {
  const auto report_due = [&] {
    return last_reported_ +
           (has_new_progress_ ? std::min(progress_interval_, heartbeat_interval_) : heartbeat_interval_);
  };
  if (must_report_ || now >= report_due()) {
    ++reports_;
    effects.report = report();
    last_reported_ = now;
    must_report_ = has_new_progress_ = false;
  }
  // A TCP connection can look open long after the coordinator is gone, so reconnect after a silence.
  if (now - std::max(last_assigned_, last_reconnect_) > heartbeat_timeout_) {
    effects.reconnect = true;
    last_reconnect_ = now;
  }
  next_decision_ = std::min(next_decision_, report_due());
}

v1::WorkerReport Node::report() const {
  v1::WorkerReport whole;
  *whole.mutable_node() = info_;
  whole.set_sequence(reports_);
  whole.mutable_snapshots()->Add(snapshots_.begin(), snapshots_.end());
  if (predecessor_) *whole.mutable_predecessor() = *predecessor_;
  for (const auto& [key, attempt] : attempts_) {
    v1::AttemptReport& part = *whole.add_attempts();
    *part.mutable_id() = attempt.assignment.id();
    part.set_orphaned(attempt.is_orphaned);
    part.mutable_notices()->Add(attempt.notices.begin(), attempt.notices.end());
    part.mutable_rendezvous()->mutable_puts()->insert(attempt.puts.begin(), attempt.puts.end());
    for (const auto& [number, rank] : attempt.ranks) {
      v1::RankReport& own = *part.add_ranks() = rank.report;
      *own.mutable_activity() = rank.clock.activity();
      if (rank.stack.round() != 0 && rank.stack.round() == attempt.assignment.stack_request().round())
        *own.mutable_stack() = rank.stack;
      if (const auto spare = spares_.status_of({key.job, number - attempt.assignment.first_rank()}))
        *own.mutable_spare() = *spare;
      if (!rank.wants.empty()) own.mutable_activity()->mutable_position()->set_waiting_in("the rendezvous");
      part.mutable_rendezvous()->mutable_wants()->Add(rank.wants.begin(), rank.wants.end());
    }
  }
  errands_.report(whole);
  return whole;
}

void Node::Attempt::add_notice(const std::string& notice) {
  if (notices.size() < kMaxNotices && std::ranges::count(notices, notice) == 0) notices.push_back(notice);
}

bool Node::Attempt::has_live_ranks() const {
  return std::any_of(ranks.begin(), ranks.end(),
                     [](const auto& entry) { return !entry.second.report.has_exit(); });
}

Milliseconds Node::Attempt::idle_time() const {
  int64_t least = kLongestIdleStop.count();
  for (const auto& [number, rank] : ranks) least = std::min(least, rank.clock.activity().idle_ms());
  return Milliseconds(least);
}

bool Node::has_live_ranks() const {
  return std::any_of(attempts_.begin(), attempts_.end(),
                     [](const auto& entry) { return entry.second.has_live_ranks(); });
}

}  // namespace tlcoord
