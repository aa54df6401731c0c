#include "tests/sim/queue_world.h"

#include "common/spec/job_check.h"
#include "proto/job.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/resources.proto.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

using namespace std::chrono_literals;

constexpr Milliseconds kTimeToStart = 1min;
constexpr Milliseconds kTimeToSave = 30s;
constexpr Milliseconds kNever = std::chrono::years(10);

void require(bool holds, std::string_view rule, const Job& job) {
  if (!holds) throw Error("{} of {}: {}", job.id(), job.record().owner(), rule);
}

}  // namespace

QueueWorld::QueueWorld(int nodes, int gpus_per_node, Quotas quotas)
    : quotas_(std::move(quotas)),
      gpus_(nodes * gpus_per_node),
      gpus_per_node_(gpus_per_node),
      cluster_({.id = "cluster", .term = 1}, {1s, kNever}, now_, kNever) {
  cluster_.set_quotas(quotas_, now_, effects_);
  for (int index = 0; index < nodes; ++index) {
    v1::WorkerReport hello;
    v1::NodeInfo& info = *hello.mutable_node();
    info.set_name(fmt::format("n{:02}", index));
    info.set_incarnation("1");
    info.set_memory_bytes(int64_t{1} << 40);
    for (int id = 0; id < gpus_per_node; ++id) {
      info.add_gpus()->set_id(id);
      info.mutable_gpus(id)->set_memory_bytes(int64_t{80} << 30);
    }
    nodes_[info.name()] = info;
    cluster_.report(hello, now_, effects_);
  }
}

std::vector<JobOutcome> QueueWorld::run(const std::vector<QueuedJob>& jobs) {
  last_arrival_ = kBeginning + jobs.back().arrival;
  for (auto next = jobs.begin(); next != jobs.end() || !unfinished_.empty();) {
    const auto first =
        std::ranges::min_element(running_, {}, [](const auto& entry) { return entry.second.ends; });
    const Time ends = first != running_.end() ? first->second.ends : Time::max();
    const Time arrives = next != jobs.end() ? kBeginning + next->arrival : Time::max();
    if (std::min(ends, arrives) == Time::max())
      throw Error("{} waits on an idle cluster", job_id(*unfinished_.begin()));
    now_ = std::min(ends, arrives);
    if (ends <= arrives) {
      end_attempt(first->first);
    } else {
      submit(*next++);
    }
    follow_decisions();
    check_queue();
  }
  return outcomes_;
}

void QueueWorld::submit(const QueuedJob& job) {
  static const v1::Job kCommand =
      command_job({"resources.device=cuda", "fault_tolerance.snapshot_every=never"});
  v1::SubmitRequest request;
  v1::Job& spec = *request.mutable_job() = kCommand;
  spec.set_priority(job.priority);
  spec.mutable_resources()->set_world_size(job.gpus);
  spec.mutable_resources()->set_min_world_size(job.least_gpus);
  if (job.least_gpus == 0) spec.mutable_resources()->set_ranks_per_node(std::min(job.gpus, gpus_per_node_));
  spec.mutable_fault_tolerance()->set_max_restarts(job.is_restartable ? 1 : 0);
  const User user{job.owner};
  cluster_.submit(request, make_plan(cluster_.plan_request_for(request, user).value()), user, now_, effects_);
  jobs_.push_back(job);
  outcomes_.emplace_back();
  unfinished_.insert(std::ssize(jobs_));
}

void QueueWorld::end_attempt(int64_t sequence) {
  const Running running = running_.extract(sequence).mapped();
  const v1::AttemptRecord attempt = cluster_.jobs().at(sequence).record().attempt();
  const Time worked_until = running.is_stopping ? now_ - kTimeToSave : now_;
  const auto work_until = [&](Time end) {
    return attempt.ranks_size() * std::max(0.0, to_seconds(end - running.started - kTimeToStart));
  };
  outcomes_[sequence - 1].gpu_seconds += work_until(worked_until);
  outcomes_[sequence - 1].gpu_seconds_in_time += work_until(std::min(worked_until, last_arrival_));
  for (const v1::Allocation& allocation : attempt.allocations()) {
    v1::WorkerReport report;
    *report.mutable_node() = nodes_.at(allocation.node());
    v1::AttemptReport& part = *report.add_attempts();
    part.mutable_id()->set_cluster("cluster");
    part.mutable_id()->set_job(job_id(sequence));
    part.mutable_id()->set_number(attempt.number());
    for (int rank = 0; rank < allocation.rank_count(); ++rank) {
      part.add_ranks()->set_rank(allocation.first_rank() + rank);
      part.mutable_ranks(rank)->mutable_exit()->set_killed_by_worker(running.is_stopping);
    }
    cluster_.report(report, now_, effects_);
  }
}

void QueueWorld::follow_decisions() {
  while (!effects_.plans.empty()) {
    for (const PlanRequest& request : std::exchange(effects_.plans, {}))
      cluster_.planned(make_plan(request), now_, effects_);
  }
  for (const std::string& id : std::exchange(effects_, {}).store_jobs) {
    const Job& job = cluster_.job(id);
    const int64_t sequence = job.record().sequence();
    JobOutcome& outcome = outcomes_[sequence - 1];
    const auto since_beginning = std::chrono::floor<Milliseconds>(now_ - kBeginning);
    if (job.is_over() && unfinished_.erase(sequence) > 0) {
      require(job.record().state() == v1::JOB_STATE_SUCCEEDED && job.record().restarts() == 0,
              "it succeeds with no restart", job);
      outcome.end = since_beginning;
      outcome.preemptions = job.record().preemptions();
    }
    if (job.holds_slots() && !running_.contains(sequence)) {
      const double left =
          jobs_[sequence - 1].gpus * to_seconds(jobs_[sequence - 1].length) - outcome.gpu_seconds;
      const Milliseconds time(
          std::max<int64_t>(0, std::llround(1000 * left / job.record().attempt().ranks_size())));
      running_[sequence] = {job.record().attempt().number(), now_, now_ + kTimeToStart + time};
      if (outcome.first_start < 0ms) outcome.first_start = since_beginning;
    }
    if (job.is_stopping() && !std::exchange(running_.at(sequence).is_stopping, true)) {
      running_.at(sequence).ends = now_ + kTimeToSave;
      if (!job.record().attempt().preempted_for().empty()) check_preemption(job);
    }
  }
}

int QueueWorld::gpus_of(const std::string& owner, bool with_restartable) const {
  int gpus = 0;
  for (const auto& [sequence, running] : running_) {
    const Job& job = cluster_.jobs().at(sequence);
    if (job.record().owner() == owner && (with_restartable || !is_restartable(job.spec())))
      gpus += job.record().attempt().ranks_size();
  }
  return gpus;
}

bool QueueWorld::is_over_quota(const std::string& owner, int more) const {
  return quotas_.contains(owner) && gpus_of(owner, true) + more > quotas_.at(owner);
}

void QueueWorld::check_preemption(const Job& victim) const {
  const Job& other = cluster_.job(victim.record().attempt().preempted_for());
  require(is_restartable(victim.spec()), "only a restartable job is preempted", victim);
  require(other.spec().priority() > victim.spec().priority() || quotas_.contains(victim.record().owner()),
          "a job is preempted only by a higher priority, or over a quota", victim);
  // Each arrival or end may change what should run, but nothing else may.
  require(victim.record().preemptions() <= 2 * std::ssize(jobs_), "nothing thrashes", victim);
}

// A job of one GPU at the head of the queue, and within its quota, never waits for a job that it may preempt.
void QueueWorld::check_queue() const {
  int used = 0;
  bool is_any_stopping = false;
  for (const auto& [sequence, running] : running_) {
    const Job& job = cluster_.jobs().at(sequence);
    const std::string& owner = job.record().owner();
    require(!quotas_.contains(owner) || gpus_of(owner, false) <= quotas_.at(owner),
            "only restartable jobs exceed a quota", job);
    used += job.record().attempt().ranks_size();
    is_any_stopping |= running.is_stopping;
  }
  const auto first = std::ranges::find(
      unfinished_, 1, [&](int64_t sequence) { return cluster_.jobs().at(sequence).queue_position(); });
  if (first == unfinished_.end() || is_any_stopping) return;
  const Job& head = cluster_.jobs().at(*first);
  if (jobs_[*first - 1].gpus > 1 || is_over_quota(head.record().owner(), 1)) return;
  require(used == gpus_, "it waits beside a free GPU", head);
  for (const auto& [sequence, running] : running_) {
    const Job& job = cluster_.jobs().at(sequence);
    require(!is_over_quota(job.record().owner()), "a quota is exceeded only while others are idle", job);
    require(!is_restartable(job.spec()) || job.spec().priority() >= head.spec().priority(),
            "a higher priority does not wait for it", job);
  }
}

}  // namespace tlcoord::test
