#include "coordinator/core/job.h"

#include <algorithm>
#include <csignal>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/plan/mesh.h"
#include "common/spec/job_check.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/launchers.h"
#include "coordinator/core/node_table.h"
#include "coordinator/core/resume_point.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/stalls.h"
#include "coordinator/core/usage.h"
#include "proto/attempt.proto.h"
#include "proto/errand.proto.h"

namespace tlcoord {
namespace {

constexpr int kMaxSignals = 1000;
constexpr Milliseconds kProgressStorePeriod{10'000};
constexpr int kMaxNotices = 100;
constexpr int kValidationsKept = 32;

bool all_ranks_are(const v1::AttemptRecord& attempt, v1::RankState state,
                   v1::RankState or_else = v1::RANK_STATE_SUCCEEDED) {
  for (int rank = attempt.ranks_size() - 1; rank >= 0; --rank) {
    if (const v1::RankState own = state_of(attempt, rank); own != state && own != or_else) return false;
  }
  return true;
}

// An attempt reports only its own validations. Those before its first stay, so that a restart hides none from
// a display that looks now and then.
void take_progress(const v1::Progress& news, v1::Progress& known) {
  v1::Progress merged = news;
  auto& points = *merged.mutable_validations();
  const int64_t end = points.empty() ? news.step() + 1 : points[0].step();
  const int room = std::max(0, kValidationsKept - points.size());
  points.Clear();
  for (const v1::ValidationPoint& point : known.validations()) {
    if (point.step() < end) *points.Add() = point;
  }
  points.DeleteSubrange(0, std::max(0, points.size() - room));
  points.MergeFrom(news.validations());
  known = std::move(merged);
}

}  // namespace

std::string job_id(int64_t sequence) { return fmt::format("job-{}", sequence); }

int64_t sequence_of(const std::string& id) { return parse_integer(id.substr(id.find('-') + 1)).value_or(0); }

const Job* find_job_in(const std::map<int64_t, Job>& jobs, const std::string& id) {
  const int64_t sequence = sequence_of(id);
  return job_id(sequence) == id && jobs.contains(sequence) ? &jobs.at(sequence) : nullptr;
}

void forget_secrets(v1::JobRecord& record) {
  record.mutable_job()->clear_env();
  record.mutable_job()->clear_caller();
  record.clear_submitted();
  record.clear_snapshot_key();
}

Job::Job(v1::JobRecord record, Time now) : record_(std::move(record)), progress_stored_(now) {
  if (holds_slots()) index_allocations();
}

void Job::index_allocations() {
  allocation_by_node_.clear();
  for (int index = 0; index < record_.attempt().allocations_size(); ++index)
    allocation_by_node_[record_.attempt().allocations(index).node()] = index;
}

void Job::start(const AttemptStart& start, Time now, Effects& effects) {
  const auto& [allocations, plan, host, unplanned_size] = start.placement;
  const int number =
      std::max(least_next_attempt_, record_.has_attempt() ? record_.attempt().number() + 1 : 0);
  drop_errand(effects);
  record_.clear_is_snapshot_saved();
  *record_.mutable_earlier_counters() = total_counters(record_);
  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  attempt.Clear();
  attempt.set_number(number);
  attempt.mutable_allocations()->Add(allocations.begin(), allocations.end());
  for (int rank = 0; rank < ranks_in(allocations); ++rank) attempt.add_ranks()->set_rank(rank);
  planning_.by_size[Mesh::of(record_.plan()).size()] = record_.plan();
  *record_.mutable_plan() = plan;
  *attempt.mutable_host_memory() = host.memory;
  attempt.mutable_resume_from()->Add(start.resume_from.begin(), start.resume_from.end());
  if (record_.snapshot_key().empty()) record_.set_snapshot_key(start.snapshot_key);
  if (!host.why_no_staging.empty())
    add_notice("training waits for each checkpoint to be written, since " + host.why_no_staging);
  if (!host.why_no_snapshots.empty())
    add_notice("there are no snapshots, so a restart goes back to the newest checkpoint on disk: " +
               host.why_no_snapshots);
  attempt.set_started_ms(unix_ms(now));
  if (record_.started_ms() == 0) record_.set_started_ms(unix_ms(now));
  holders_.reset();
  attempt.set_step_at_start(record_.progress().step());
  index_allocations();
  enter(number == 0 ? v1::JOB_STATE_STARTING : v1::JOB_STATE_RESTARTING,
        fmt::format("attempt {} is starting on {}", number, count_of(std::ssize(allocations), "node")),
        effects);
  tell_nodes(effects);
}

void Job::cancel(const std::string& by, int stop_signal, Effects& effects) {
  if (is_over() || record_.cancel_requested()) return;
  record_.set_cancel_requested(true);
  record_.set_cancelled_by(by);
  effects.store_jobs.insert(id());
  if (holds_slots()) {
    if (task().runs_user_program && stop_signal == SIGINT)
      record_.mutable_attempt()->set_stop_signal(stop_signal);
    return set_goal(v1::GOAL_STOP, "cancelled; saving and stopping", effects);
  }
  // Skip any back-off, and try the save step once more.
  record_.clear_not_before_ms();
  if (record_.has_errand()) record_.mutable_errand()->clear_is_last();
  const char* when = record_.errand().has_prepare()
                         ? "cancelled while it was prepared; it has trained and removed nothing"
                         : "cancelled while it waited";
  if (!record_.has_ending()) return end(v1::JOB_STATE_CANCELLED, when, effects);
  if (!record_.storage_problem().empty()) record_.mutable_ending()->set_state(v1::JOB_STATE_CANCELLED);
}

void Job::signal(const v1::SignalRequest& request, Effects& effects) {
  for (const v1::SignalRequest& earlier : record_.attempt().signals()) {
    if (!request.request_id().empty() && earlier.request_id() == request.request_id()) return;
  }
  if (request.signal() < 1 || request.signal() > 31)
    throw InputError("there is no signal {}", request.signal());
  if (record_.state() != v1::JOB_STATE_RUNNING || !holds_slots())
    throw InputError("{} is {}; only a running job can take a signal", id(), name_of(record_.state()));
  if (record_.attempt().signals_size() >= kMaxSignals)
    throw InputError("an attempt takes at most {} signals", kMaxSignals);
  *record_.mutable_attempt()->add_signals() = request;
  effects.store_jobs.insert(id());
  tell_nodes(effects);
}

void Job::add_launcher(const v1::SubmitRequest& request, Effects& effects) {
  if (is_repeated_join(record_, request)) return;
  record_.add_launchers(request.launch().launcher());
  record_.add_joined_request_ids(request.request_id());
  effects.store_jobs.insert(id());
}

void Job::note_finish(Time now, Effects& effects) {
  record_.set_finished_ms(unix_ms(now));
  effects.store_jobs.insert(id());
}

void Job::observe(const v1::NodeInfo& node, const v1::AttemptReport& report, Time now, Effects& effects) {
  const v1::Allocation* allocation = live_allocation_on(node);
  if (allocation == nullptr || report.id().number() != record_.attempt().number()) return;
  for (const std::string& notice : report.notices()) add_notice(notice);
  if (report.orphaned()) move(fmt::format("the worker on {} had lost the coordinator", node.name()), effects);
  rendezvous_.update(node.name(), report.rendezvous(), effects.send_to);
  if (std::ranges::any_of(report.ranks(), &v1::RankReport::pid))
    note_folder(node_rank_of(node.name()), node.name(), folder_name_for(node.name()), effects);
  for (const v1::RankReport& rank : report.ranks()) {
    if (rank.rank() >= allocation->first_rank() &&
        rank.rank() < allocation->first_rank() + allocation->rank_count())
      observe_rank(rank, now, effects);
  }
  if (record_.state() != v1::JOB_STATE_RUNNING && record_.attempt().goal() == v1::GOAL_RUN &&
      all_ranks_are(record_.attempt(), v1::RANK_STATE_RUNNING))
    enter(v1::JOB_STATE_RUNNING, "", effects);
  if (has_recovered()) note_recovery(now, effects);
  end_stack_round_if_done(now, effects);
  if (!record_.attempt().resume_from().empty() && has_outgrown_resume_point(record_)) {
    for (const v1::ShardLocation& location : record_.attempt().resume_from())
      effects.send_to.insert(location.holder().node());
    record_.mutable_attempt()->clear_resume_from();
    effects.store_jobs.insert(id());
  }
  conclude_if_ended(now, effects);
}

void Job::observe_rank(const v1::RankReport& report, Time now, Effects& effects) {
  v1::RankReport& known = *record_.mutable_attempt()->mutable_ranks(report.rank());
  if (known.has_exit()) return;

  // A starting rank's summary tells of its download.
  if (const v1::Progress& now_at = report.progress();
      now_at.phase() == v1::PHASE_START && !now_at.summary().empty() &&
      now_at.summary() != known.progress().summary() && record_.attempt().goal() == v1::GOAL_RUN)
    wait(fmt::format("on {}: {}", allocation_of(record_.attempt(), report.rank()).node(),
                     one_line(now_at.summary())));
  known = report;
  known.clear_stack();
  if (report.has_code()) note_code(report.code(), effects);
  if (report.activity().has_reported()) record_.set_shows_steps(true);
  stack_rounds_.take(report.rank(), report.stack());
  if (report.progress().has_state() && task().runs_user_program && !spec().has_state()) {
    record_.mutable_job()->set_has_state(true);
    effects.store_jobs.insert(id());
  }
  // A restarted program reports step 0 at first, which must not replace the job's progress.
  const bool is_blank =
      task().runs_user_program && !report.progress().has_loss() && report.progress().step() == 0;
  if (!is_blank && report.rank() == 0 && report.progress().phase() != v1::PHASE_START)
    take_progress(report.progress(), *record_.mutable_progress());
  if (report.has_exit()) note_end(report.rank(), now, effects);
}

void Job::note_code(const v1::CodeVersion& code, Effects& effects) {
  if (record_.has_code() && record_.code().checksum() == code.checksum()) return;
  if (record_.has_code()) {
    record_.set_has_code_changed(true);
    add_notice(
        fmt::format("warning: attempt {} runs other code than the attempt before, since the workdir has "
                    "changed; set upload to keep a job's code as it was",
                    record_.attempt().number()));
  }
  *record_.mutable_code() = code;
  effects.store_jobs.insert(id());
}

void Job::note_end(int rank, Time now, Effects& effects) {
  record_.mutable_attempt()->add_exit_order(rank);
  if (is_fault(record_.attempt(), rank) || is_consequence(record_.attempt(), rank)) {
    note_trouble(now);
    effects.store_jobs.insert(id());
  }
  if (is_fault(record_.attempt(), rank)) {
    stop_after_failure(fmt::format("stopping, since rank {} on {} has ended", rank,
                                   allocation_of(record_.attempt(), rank).node()),
                       effects);
  }
}

// The engine cannot save once a rank is gone, so its other ranks leave the attempt at once. A user program
// gets a signal and its grace period, since it may have cleaning up to do.
void Job::stop_after_failure(const std::string& reason, Effects& effects) {
  if (!record_.attempt().has_failed()) {
    // Even during a graceful stop, which can no longer save.
    record_.mutable_attempt()->set_has_failed(true);
    tell_nodes(effects);
  }
  set_goal(task().runs_user_program ? v1::GOAL_STOP : v1::GOAL_KILL, reason, effects);
}

void Job::lose_node(const std::string& node, const std::string& reason, Time now, Effects& effects) {
  if (record_.errand().node() == node) drop_errand(effects);
  if (!allocation_by_node_.contains(node)) return;
  v1::Allocation& allocation = *record_.mutable_attempt()->mutable_allocations(allocation_by_node_.at(node));
  if (!allocation.lost_reason().empty()) return;
  allocation.set_lost_reason(reason);
  effects.store_jobs.insert(id());
  for (int rank = allocation.first_rank(); rank < allocation.first_rank() + allocation.rank_count(); ++rank) {
    if (!record_.attempt().ranks(rank).has_exit()) note_end(rank, now, effects);
  }
  conclude_if_ended(now, effects);
}

void Job::move(const std::string& why, Effects& effects) {
  if (!holds_slots() || record_.attempt().goal() != v1::GOAL_RUN) return;
  record_.mutable_attempt()->set_drained(true);
  set_goal(v1::GOAL_STOP, (is_restartable(spec()) ? "saving and stopping, since " : "stopping, since ") + why,
           effects);
}

void Job::leave_node(const v1::NodeInfo& node, const std::string& why, Effects& effects) {
  if (live_allocation_on(node) != nullptr) move(why, effects);
}

void Job::tick(Time now, Milliseconds heartbeat_timeout, Effects& effects) {
  if (record_.state() == v1::JOB_STATE_RUNNING && now - progress_stored_ >= kProgressStorePeriod) {
    progress_stored_ = now;
    effects.store_jobs.insert(id());
  }
  if (!holds_slots()) return;
  const int64_t run_ms = record_.earlier_run_ms() + unix_ms(now) - record_.attempt().started_ms();
  if (record_.attempt().goal() == v1::GOAL_RUN && passes_time_limit(run_ms) && !stop_after_stacks_) {
    if (task().runs_user_program) {
      take_stacks_and_stop({PendingStop::kTimeLimit}, now, effects);
    } else {
      stop_for_time_limit(effects);
    }
  }
  watch_for_stall(now, heartbeat_timeout, effects);
}

v1::SnapshotLease Job::snapshot_lease(const std::string& cluster) const {
  const v1::AttemptRecord& attempt = record_.attempt();
  v1::SnapshotLease lease;
  lease.mutable_attempt()->set_cluster(cluster);
  lease.mutable_attempt()->set_job(id());
  lease.mutable_attempt()->set_number(attempt.number());
  lease.set_key(record_.snapshot_key());
  if (!attempt.resume_from().empty()) {
    lease.set_resumed_attempt(attempt.resume_from(0).shard().attempt().number());
    lease.set_resumed_step(attempt.resume_from(0).shard().step());
  }
  return lease;
}

void Job::assign(const v1::NodeInfo& node, v1::Assignment& assignment) const {
  if (const v1::ErrandRecord& errand = record_.errand();
      errand.incarnation() == node.incarnation() && errand.node() == node.name()) {
    v1::Errand& orders = *assignment.add_errands();
    orders.mutable_id()->set_cluster(assignment.cluster());
    orders.mutable_id()->set_job(id());
    orders.mutable_id()->set_number(record_.errands());
    *orders.mutable_job() = spec_in(node, record_.folders().empty() ? "" : record_.folders(0).name());
    if (errand.has_prepare()) *orders.mutable_prepare() = errand.prepare();
    if (errand.has_save()) *orders.mutable_save() = errand.save();
  }

  if (holds_slots() && std::ranges::count(record_.folders(), node.name(), &v1::JobFolder::node) > 0)
    assignment.set_has_needed_files(true);
  const v1::Allocation* allocation = live_allocation_on(node);
  if (allocation == nullptr) return;
  v1::AttemptAssignment& part = *assignment.add_attempts();
  part.mutable_id()->set_cluster(assignment.cluster());
  part.mutable_id()->set_job(id());
  part.mutable_id()->set_number(record_.attempt().number());
  part.set_goal(record_.attempt().goal());
  part.set_stop_signal(record_.attempt().stop_signal());
  part.set_has_failed(record_.attempt().has_failed());
  if (record_.attempt().has_stall()) part.set_culprit(record_.attempt().stall().rank());
  if (stack_rounds_.awaits(*allocation)) *part.mutable_stack_request() = stack_rounds_.request();
  part.set_first_rank(allocation->first_rank());
  part.set_rank_count(allocation->rank_count());
  part.set_threads_per_rank(allocation->threads_per_rank());
  *part.mutable_gpu_ids() = allocation->gpu_ids();
  part.set_node_rank(allocation_by_node_.at(node.name()));
  part.set_node_count(record_.attempt().allocations_size());
  for (const v1::SignalRequest& request : record_.attempt().signals()) part.add_signals(request.signal());
  *part.mutable_job() = spec_in(node, folder_name_for(node.name()));
  *part.mutable_plan() = record_.plan();
  rendezvous_.answer(node.name(), part);

  const v1::HostMemory& memory = record_.attempt().host_memory();
  v1::SnapshotOrders& orders = *part.mutable_snapshots();
  orders.set_takes_snapshots(!memory.snapshot_bytes().empty());
  orders.set_stages_checkpoints(!memory.staging_bytes().empty());
  if (wants_snapshots(spec())) orders.set_key(record_.snapshot_key());
  if (memory.copy_to().contains(node.name())) *orders.mutable_copy_to() = memory.copy_to().at(node.name());
  if (record_.state() == v1::JOB_STATE_RUNNING) return;
  choose_holders(record_.attempt().resume_from(), node.name(), part.node_rank(), orders);
  *part.mutable_preparation() = record_.preparation();
  if (allocation->first_rank() > 0 || !task().trains) return;
  for (std::string& line : log_lines()) part.add_log_lines(std::move(line));
}

bool Job::keeps_spares_on(const v1::NodeRecord& node) const {
  if (!restarts_warm(spec()) || is_ending() || record_.cancel_requested()) return false;
  const std::string& name = node.info().name();
  if (holds_slots()) return allocation_by_node_.contains(name);
  if (std::ranges::count(record_.attempt().allocations(), name, &v1::Allocation::node) == 0) return false;
  if (task().runs_user_program) return true;
  // The engine's processes hold on to devices, so they wait only for a restart that may come to this node.
  // And if attempts keep failing at once, the survivors themselves may be the cause.
  return record_.attempt().has_failed() && record_.storage_problem().empty() && !is_out_of_service(node) &&
         record_.fruitless_failures() < 2;
}

const v1::Allocation* Job::live_allocation_on(const v1::NodeInfo& node) const {
  const auto found = allocation_by_node_.find(node.name());
  if (found == allocation_by_node_.end()) return nullptr;
  const v1::Allocation& allocation = record_.attempt().allocations(found->second);
  return allocation.incarnation() == node.incarnation() && allocation.lost_reason().empty() ? &allocation
                                                                                            : nullptr;
}

void Job::add_notice(const std::string& notice) {
  const auto& notices = record_.notices();
  if (notices.size() < kMaxNotices && std::count(notices.begin(), notices.end(), notice) == 0)
    record_.add_notices(notice);
}

void Job::set_goal(v1::Goal goal, const std::string& reason, Effects& effects) {
  if (goal <= record_.attempt().goal()) return;
  record_.mutable_attempt()->set_goal(goal);
  enter(record_.state(), reason, effects);
  tell_nodes(effects);
}

void Job::conclude_if_ended(Time now, Effects& effects) {
  v1::AttemptRecord& attempt = *record_.mutable_attempt();
  if (attempt.exit_order_size() < attempt.ranks_size()) return;
  *record_.mutable_use() = use_of(record_, unix_ms(now));
  attempt.set_over(true);
  learn_phase_times(record_);
  rendezvous_ = {};
  stack_rounds_ = {};
  stop_after_stacks_.reset();
  effects.has_news_for_clients = true;
  keep_exit_reasons();
  allocation_by_node_.clear();
  record_.set_earlier_run_ms(record_.earlier_run_ms() + unix_ms(now) - attempt.started_ms());
  tell_nodes(effects);
  const auto out_of_time = [](const std::string& more) {
    return "its time_limit was up" + (more.empty() ? "" : ": " + more);
  };
  if (record_.cancel_requested()) {
    if (is_fault(attempt, attempt.exit_order(0))) {
      if (const RootCause root = find_root_cause(attempt); root.storage_problem.empty())
        add_failure(root.failure, now, effects);
    }
    end(v1::JOB_STATE_CANCELLED, describe_stop(record_), effects);
  } else if (all_ranks_are(attempt, v1::RANK_STATE_SUCCEEDED)) {
    note_recovery(now, effects);  // it may have had no step left to do
    end(v1::JOB_STATE_SUCCEEDED, "", effects);
  } else if (record_.out_of_time()) {
    const std::string stall =
        attempt.has_standstill() ? "; it had stalled: " + attempt.standstill().detail() : "";
    end(v1::JOB_STATE_CANCELLED, out_of_time(describe_stop(record_)) + stall, effects);
  } else {
    follow_failure(now, effects);
    if (!is_ending() && passes_time_limit(record_.earlier_run_ms()))
      end(v1::JOB_STATE_CANCELLED, out_of_time(record_.reason()), effects);
  }
}

void Job::fail_if_it_may_have_run(Effects& effects) {
  if (!is_waiting() || is_restartable(spec())) return;
  end(v1::JOB_STATE_FAILED,
      "the coordinator's state was restored from a backup, and this job may have run since; submit it again "
      "if not",
      effects);
}

void Job::enter(v1::JobState state, const std::string& reason, Effects& effects) {
  TL_ASSERT(!is_over());
  record_.set_state(state);
  record_.set_reason(reason);
  effects.store_jobs.insert(id());
  effects.log.push_back(fmt::format("{} {}{}{}", id(), name_of(state), reason.empty() ? "" : ": ", reason));
  if (!is_over()) return;
  drop_errand(effects);
  forget_secrets(record_);
}

void Job::tell_nodes(Effects& effects) const {
  for (const v1::Allocation& allocation : record_.attempt().allocations())
    effects.send_to.insert(allocation.node());
  for (const auto& node : record_.attempt().host_memory().copy_to())
    effects.send_to.insert(node.second.node());
}

}  // namespace tlcoord
