#include "tests/sim/referee.h"

#include "coordinator/core/job_status.h"
#include "proto/job/fault_tolerance.proto.h"

namespace tlcoord::sim {
namespace {

void require(bool holds, std::string_view rule, const std::string& subject) {
  if (!holds) throw Error("{}: {}", subject, rule);
}

}  // namespace

void Referee::saw_acknowledged(const std::string& request, const std::string& job) {
  require(acknowledged_.emplace(request, job).first->second == job, "a repeated submit makes one job", job);
}

void Referee::saw_start(const v1::RankStart& start) {
  const AttemptKey key = AttemptKey::of(start.attempt());
  Attempt& attempt = attempts_[key];
  require(attempt.started_ranks.insert(start.rank()).second, "a rank starts once", key.job);
  attempt.nodes.insert(start.node());

  const auto& shards = start.snapshots().resume_from();
  const int64_t step = shards.empty() ? 0 : shards[0].shard().step();
  require(attempt.resumed_step.value_or(step) == step, "all ranks resume from one step", key.job);
  attempt.resumed_step = step;
  if (shards.empty()) return;
  std::map<int, std::set<int>> writers;
  for (const v1::ShardLocation& location : shards) {
    const v1::SnapshotShard& shard = location.shard();
    const Attempt& writer = attempts_[AttemptKey::of(shard.attempt())];
    require(shard.attempt().job() == key.job && shard.step() == step &&
                step <= writer.step_when_superseded.value_or(0),
            "no step that a stale attempt took is resumed from", key.job);
    writers[shard.model_shard()].insert(shard.rank());
  }
  require(std::ssize(writers) == shards[0].shard().model_shards(), "a snapshot has every model shard",
          key.job);
  for (const v1::ShardLocation& location : shards)
    require(std::ssize(writers[location.shard().model_shard()]) == location.shard().parts(),
            "a snapshot has every part", key.job);
}

void Referee::saw_program_start(const v1::RankStart& start) {
  std::optional<int>& first = jobs_[start.attempt().job()].attempt_of_program;
  if (!first) first = start.attempt().number();
  require(*first == start.attempt().number() || start.job().fault_tolerance().max_restarts() > 0 ||
              (uses_state(start.job()) && attempts_[{"cluster", start.attempt().job(), *first}].step > 0),
          "a program that may not restart starts once", start.attempt().job());
}

void Referee::saw_warm_start(const v1::RankStart& spare, const v1::RankStart& start) {
  require(std::ranges::equal(spare.gpus(), start.gpus()), "a spare has its rank's GPUs",
          start.attempt().job());
  jobs_[start.attempt().job()].has_started_warm = true;
}

void Referee::check_coordinator(const Cluster& cluster) {
  for (const auto& [request, job] : acknowledged_)
    require(cluster.job(job).record().request_id() == request, "an acknowledged job is never lost", job);
  steps_.note_lost_nodes(cluster);
  for (const auto& [sequence, job] : cluster.jobs()) {
    check_sharing(cluster, job);
    check_job(job);
  }
  check_slots(cluster);
  check_nodes(cluster);
}

void Referee::saw_resume(const AttemptKey& attempt, int64_t step) {
  Attempt& before = attempts_[{attempt.cluster, attempt.job, attempt.number - 1}];
  if (!std::exchange(before.owes_its_steps, false) || before.is_harmed || before.has_lost_node ||
      has_disk_been_full_)
    return;
  require(step >= before.step, "a preemption loses no step", attempt.job);
  ++lossless_preemptions_;
}

// A stale attempt may have trained too, but only the one that the survivors were in counts.
void Referee::saw_live_resume(const AttemptKey& attempt, int64_t step) {
  AttemptKey earlier = attempt;
  for (--earlier.number; earlier.number > 0 && attempts_[earlier].step == 0;) --earlier.number;
  const Attempt& last_to_train = attempts_[earlier];
  // An attempt that rolled back, and then failed before its first step, has left its survivors an earlier
  // step.
  const bool may_have_rolled_back = earlier.number < attempt.number - 1 || last_to_train.step == 0;
  require(step == last_to_train.step || may_have_rolled_back, "survivors repeat no step and skip none",
          attempt.job);
  attempts_[attempt].has_resumed_live = true;
}

void Referee::saw_crash(const v1::NodeInfo& node) {
  crashed_workers_.insert(node.name() + node.incarnation());
  steps_.saw_crash(node);
  for (auto& [key, attempt] : attempts_) attempt.has_lost_node |= attempt.nodes.contains(node.name());
}

void Referee::check_sharing(const Cluster& cluster, const Job& job) {
  const v1::JobRecord& record = job.record();
  const std::string id = job.id();
  require(!record.cancel_requested() || record.cancelled_by() == record.owner() ||
              record.cancelled_by() == kAdministrator,
          "only its owner or an administrator cancels a job", id);
  for (const std::string& other : job.spec().after())
    require(!record.has_attempt() || cluster.job(other).record().state() == v1::JOB_STATE_SUCCEEDED,
            "a job runs after those that it names", id);

  if (job.holds_slots() && !is_restartable(job.spec()) && kQuotas.contains(record.owner())) {
    int gpus = 0;
    for (const auto& [sequence, other] : cluster.jobs()) {
      if (other.record().owner() == record.owner() && !is_restartable(other.spec()))
        gpus += devices_held(other.record()).gpus;
    }
    require(gpus <= kQuotas.at(record.owner()), "only restartable jobs exceed a quota", id);
  }

  Attempt& before = attempts_[{"cluster", id, record.attempt().number() - 1}];
  Attempt& attempt = attempts_[{"cluster", id, record.attempt().number()}];
  if (job.holds_slots() && before.was_preempted)
    require(record.restarts() == before.restarts, "a preemption uses no restart", id);
  if (record.attempt().preempted_for().empty()) return;
  require(is_restartable(job.spec()), "only a restartable job is preempted", id);
  require(cluster.job(record.attempt().preempted_for()).spec().priority() > job.spec().priority() ||
              kQuotas.contains(record.owner()),
          "a job is preempted only by a higher priority, or over a quota", id);
  if (!std::exchange(attempt.was_preempted, true)) attempt.restarts = record.restarts();
  jobs_[id].was_preempted = true;
  const auto is_lost = [](const v1::Allocation& allocation) { return !allocation.lost_reason().empty(); };
  const auto is_orderly = [](const v1::RankReport& rank) {
    return !rank.exit().has_exit_reason() || rank.exit().exit_reason().kind() == v1::ExitReason::STOPPED;
  };
  attempt.owes_its_steps = has_checkpoints(job.spec()) &&
                           std::ranges::none_of(record.attempt().allocations(), is_lost) &&
                           std::ranges::all_of(record.attempt().ranks(), is_orderly);
}

void Referee::check_nodes(const Cluster& cluster) {
  for (const char* name : {"n1", "n2", "n3", "n4"}) {
    if (!cluster.has_node(name)) continue;
    const v1::NodeRecord& node = cluster.node(name);
    has_set_gpu_aside_ |= is_set_aside(node, 0);
    require(!is_set_aside(node) && !is_set_aside(node, 1) &&
                (!is_set_aside(node, 0) || nodes_with_bad_gpu_.contains(name)),
            "nothing healthy is set aside", name);
  }
}

void Referee::check_job(const Job& job) {
  const v1::JobRecord& record = job.record();
  const std::string id = job.id();
  Story& story = jobs_[id];
  require(story.final_state.value_or(record.state()) == record.state(), "a final state never changes", id);
  if (story.final_state) return;

  const AttemptKey current{"cluster", id, record.attempt().number()};
  require(current.number >= story.attempt, "attempts never go back", id);
  require(!story.is_cancelled || (record.cancel_requested() && current.number == story.attempt),
          "a cancel holds", id);
  for (; story.attempt < current.number; ++story.attempt) {
    Attempt& stale = attempts_[{"cluster", id, story.attempt}];
    stale.step_when_superseded = stale.step;
    story.progress_from = record.progress().summary();
  }
  require(record.progress().summary() == story.progress_from || record.progress().summary().empty() ||
              record.progress().summary() == label_of(current),
          "a stale attempt's progress does not count", id);
  if (record.attempt().has_stall()) {
    const Attempt& attempt = attempts_[current];
    require(attempt.is_harmed || attempt.has_ended_rank, "only a hang is taken for a stall", id);
  }
  for (const v1::Allocation& allocation : record.attempt().allocations()) {
    if (!allocation.lost_reason().starts_with("its worker's port")) continue;
    require(crashed_workers_.contains(allocation.node() + allocation.incarnation()),
            "only a dead worker is given up before the timeout", id);
    story.has_lost_node_early = true;
  }
  story.has_named_a_hang |= record.attempt().standstill().has_rank();
  for (const v1::Failure& failure : record.failures()) story.causes.insert(failure.cause());
  const bool runs_once = job.task().runs_user_program && job.spec().fault_tolerance().max_restarts() == 0 &&
                         !job.spec().has_state();
  require(!runs_once || !record.attempt().drained() || has_forced_drain_, "a drain lets a program finish",
          id);
  story.has_waited_for_storage |= !record.storage_problem().empty();
  steps_.check(job);
  if (!job.is_over()) return;
  story.final_state = record.state();
  require(record.state() != v1::JOB_STATE_SUCCEEDED || attempts_[current].has_finished,
          "only its last attempt makes a job succeed", id);
}

void Referee::check_slots(const Cluster& cluster) {
  std::map<std::string_view, int> slots;
  std::set<std::pair<std::string_view, int>> gpus;
  for (const auto& [sequence, job] : cluster.jobs()) {
    for (const v1::Allocation& allocation : job.record().attempt().allocations()) {
      if (!job.holds_slots() || !allocation.lost_reason().empty()) continue;
      for (const int id : allocation.gpu_ids())
        require(gpus.emplace(allocation.node(), id).second, "no GPU is given twice", allocation.node());
      if (allocation.gpu_ids().empty())
        slots[allocation.node()] += allocation.rank_count() * allocation.threads_per_rank();
      require(slots[allocation.node()] <= cluster.node(allocation.node()).info().cpu_slots(),
              "no slot is given twice", allocation.node());
    }
  }
}

void Referee::check_machine(const v1::NodeInfo& node, const std::vector<const v1::RankStart*>& running) {
  int slots = 0;
  std::set<std::string> gpus;
  for (const v1::RankStart* start : running) {
    slots += start->gpus().empty() ? start->threads() : 0;
    require(start->gpus().empty() || gpus.insert(start->gpus(start->local_rank())).second,
            "no GPU is used twice", node.name());
  }
  require(slots <= node.cpu_slots(), "no slot is used twice", node.name());
}

std::map<std::string, int> Referee::outcomes() const {
  std::map<std::string, int> counts = steps_.outcomes();
  counts["was denied"] = denials_;
  counts["resumed where it was preempted"] = lossless_preemptions_;
  counts["set a GPU aside"] = has_set_gpu_aside_ ? 1 : 0;
  for (const auto& [id, story] : jobs_) {
    if (story.final_state) ++counts[name_of(*story.final_state)];
    if (story.has_waited_for_storage) ++counts["waited for storage"];
    if (story.was_preempted) ++counts["was preempted"];
    if (story.has_started_warm) ++counts["started warm"];
    if (story.has_lost_node_early) ++counts["gave up a node early"];
    if (story.has_named_a_hang) ++counts["named a hang"];
    if (story.attempt_of_program) ++counts["ran a program"];
    for (const v1::Cause cause : story.causes) ++counts[name_of(cause)];
  }
  for (const auto& [key, attempt] : attempts_) {
    if (attempt.has_resumed_live) ++counts["resumed from survivors"];
    if (attempt.resumed_step > 0) ++counts["resumed from a snapshot"];
    if (attempt.step > attempt.step_when_superseded.value_or(attempt.step)) ++counts["ran on when stale"];
  }
  return counts;
}

}  // namespace tlcoord::sim
