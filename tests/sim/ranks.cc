// Ranks that meet, step together, take snapshots, and fail for lack of a peer.

#include <csignal>

#include "common/plan/snapshots.h"
#include "common/spec/job_sizes.h"
#include "tests/sim/world.h"

namespace tlcoord::sim {
namespace {

constexpr int kStepsOfAProgram = 12;

RankKey key_of(const v1::RankStart& start) { return {AttemptKey::of(start.attempt()), start.rank()}; }

// Ranks with the same one hold the same state.
int model_shard_of(const v1::RankStart& start) {
  return snapshot_part(start.plan(), start.rank(), {}).model_shard;
}
int model_shards_of(const v1::RankStart& start) {
  return snapshot_part(start.plan(), start.rank(), {}).model_shards;
}

v1::RankExit exit_reason(v1::ExitReason::Kind kind) {
  v1::RankExit exit;
  exit.set_code(1);
  exit.mutable_exit_reason()->set_kind(kind);
  return exit;
}

v1::RankExit lack_of_peer(const v1::Job& job, bool timed_out) {
  if (!task_of(job).runs_user_program) return exit_reason(v1::ExitReason::PEER);
  v1::RankExit exit;
  exit.set_code(1);
  exit.set_blames_peer(true);
  exit.set_timed_out(timed_out);
  return exit;
}

}  // namespace

void World::start_rank(Machine& machine, const v1::RankStart& start) {
  const RankKey key = key_of(start);
  referee_.saw_start(start);
  int64_t held_step = 0;
  if (const auto survivor = machine.survivors.extract(SpareKey::of(start))) {
    referee_.saw_warm_start(survivor.mapped().start, start);
    if (model_shard_of(survivor.mapped().start) == model_shard_of(start))
      held_step = survivor.mapped().held_step;
  } else if (const auto spare = machine.spares.extract(SpareKey::of(start))) {
    referee_.saw_warm_start(spare.mapped(), start);
  }
  const auto& shards = start.snapshots().resume_from();
  Folder& folder = folders_[key.attempt.job];
  if (key.attempt.number > folder.newest_attempt) {
    folder.newest_attempt = key.attempt.number;
    folder.start_step = std::max(folder.checkpoint_step, shards.empty() ? 0 : shards[0].shard().step());
  }
  referee_.saw_resume(key.attempt, folder.start_step);
  if (start.job().has_upload() && !machine.unpacked.contains(start.job().command().workdir()))
    throw Error("a rank started without its upload");
  machine.processes[key] = {.start = start, .step = folder.start_step, .held_step = held_step};
  std::vector<const v1::RankStart*> running;
  for (const auto& [other, process] : machine.processes) running.push_back(&process.start);
  for (const auto& [other, survivor] : machine.survivors) running.push_back(&survivor.start);
  Referee::check_machine(machine.info, running);

  v1::FromRank message;
  message.mutable_rendezvous()->add_wants("id");
  if (key.rank == 0) (*message.mutable_rendezvous()->mutable_puts())["id"] = label_of(key.attempt);
  machine.worker->started(key, 1);
  machine.worker->heard(key, message);
}

void World::signal_rank(Machine& machine, const RankKey& key, const v1::Stop& order) {
  const int signal = order.signal();
  v1::RankExit exit;
  exit.set_signal(signal);
  Process& process = machine.processes.at(key);
  const bool is_program = task_of(process.start.job()).runs_user_program;
  exit.set_killed_by_worker(is_program);
  process.is_stopping = true;
  const bool saves_first = is_program ? process.has_committed && !order.has_failed() : process.has_met_peers;
  if (signal == SIGKILL || (!process.is_hung && !saves_first)) end_rank(machine, key, exit);
}

// A rank that hangs is in its own code, and the others wait for it.
void World::answer_stack_request(Machine& machine, const RankKey& key, const v1::StackRequest& request) {
  after(up_to(fault(8) ? 5000 : 50), [this, &machine, key, request] {
    if (!machine.processes.contains(key)) return;
    v1::FromRank message;
    v1::RankStack& stack = *message.mutable_stack();
    stack.set_round(request.round());
    stack.add_threads()->add_frames()->set_file("train.py");
    if (!machine.processes.at(key).is_hung) stack.add_pending()->set_sequence(machine.processes.at(key).step);
    machine.worker->heard(key, message);
    decide(machine);
  });
}

void World::end_rank(Machine& machine, const RankKey& key, const v1::RankExit& exit) {
  referee_.saw_end(key.attempt);
  after(up_to(fault(8) ? 3000 : 20), [this, &machine, key, exit] {
    if (machine.processes.erase(key) == 0) return;
    machine.worker->exited(key, exit);
    decide(machine);
  });
}

// A rank that hangs never answers, and a slow one may be killed first.
void World::leave_as_survivor(Machine& machine, const RankKey& key, bool has_lost_peer) {
  referee_.saw_end(key.attempt);
  after(up_to(fault(8) ? 5000 : 20), [this, &machine, key, has_lost_peer] {
    const auto found = machine.processes.find(key);
    if (found == machine.processes.end() || found->second.is_hung) return;
    Process& process = found->second;
    if (fault(16)) process.held_step = 0;  // it was in the middle of an update
    v1::FromRank reason;
    reason.mutable_exit_reason()->set_kind(v1::ExitReason::PEER);
    if (has_lost_peer) machine.worker->heard(key, reason);
    v1::RankExit exit;
    exit.mutable_survivor()->set_step(process.held_step);
    exit.mutable_survivor()->set_model_shard(model_shard_of(process.start));
    exit.mutable_survivor()->set_model_shards(model_shards_of(process.start));
    if (const std::optional<SpareKey> survivor = machine.worker->survived(key, exit)) {
      if (!machine.survivors.emplace(*survivor, process).second) throw Error("two survivors have one place");
      machine.processes.erase(found);
    }
    decide(machine);
  });
}

void World::kill_survivor(Machine& machine, const SpareKey& key) {
  const AttemptKey attempt = key_of(machine.survivors.at(key).start).attempt;
  after(up_to(fault(8) ? 3000 : 20), [this, &machine, key, attempt] {
    const auto found = machine.survivors.find(key);
    if (found == machine.survivors.end() || key_of(found->second.start).attempt != attempt) return;
    machine.survivors.erase(found);
    machine.worker->survivor_exited(key);
    decide(machine);
  });
}

// Goes on from the survivors' state if they have every model shard of one step.
void World::resume(const Gang& gang) {
  const v1::RankStart& start = gang[0].second->start;
  std::map<int64_t, std::set<int>> model_shards;  // by step
  for (const auto& [machine, process] : gang)
    model_shards[process->held_step].insert(model_shard_of(process->start));
  int64_t live_step = 0;
  for (const auto& [step, held] : model_shards) {
    if (std::ssize(held) == model_shards_of(start)) live_step = step;
  }
  if (live_step > 0) referee_.saw_live_resume(key_of(start).attempt, live_step);
  for (const auto& [machine, process] : gang) {
    if (live_step > 0) process->step = live_step;
    process->held_step = process->step;
    process->has_resumed = true;
  }
}

void World::advance_ranks() {
  std::map<AttemptKey, Gang> gangs;
  for (auto& [name, machine] : machines_) {
    for (auto& [key, process] : machine.processes) {
      if (process.has_met_peers && !process.is_hung && now_ >= machine.paused_until)
        gangs[key.attempt].emplace_back(&machine, &process);
    }
  }
  for (const auto& [attempt, gang] : gangs) {
    const auto& [machine, process] = gang[below(static_cast<int>(gang.size()))];
    if (!referee_.has_ended_rank(attempt) && std::ssize(gang) == Mesh::of(process->start.plan()).size()) {
      if (!process->has_resumed && !task_of(process->start.job()).runs_user_program) resume(gang);
      const bool stops =
          std::ranges::any_of(gang, [](const auto& member) { return member.second->is_stopping; });
      if (stops) {
        save_and_end(gang, false);
      } else {
        take_step(gang);
      }
    } else if (referee_.has_ended_rank(attempt) || below(100) == 0) {  // at once, or at communication.timeout
      referee_.saw_harm(attempt);
      if (referee_.has_finished(attempt)) continue;
      const v1::Job& job = process->start.job();
      if (!task_of(job).runs_user_program && restarts_warm(job)) {
        leave_as_survivor(*machine, key_of(process->start), true);
      } else {
        end_rank(*machine, key_of(process->start), lack_of_peer(job, !referee_.has_ended_rank(attempt)));
      }
    }
  }
  for (auto& [name, machine] : machines_) decide(machine);
}

void World::save_and_end(const Gang& gang, bool is_finished) {
  const Process& any = *gang[0].second;
  const AttemptKey attempt = key_of(any.start).attempt;
  v1::RankExit exit = is_finished ? v1::RankExit() : exit_reason(v1::ExitReason::STOPPED);
  if (attempt.number < folders_[attempt.job].newest_attempt) {
    exit = exit_reason(v1::ExitReason::INTERNAL);
  } else if (!task_of(any.start.job()).runs_user_program) {
    if (is_disk_full()) exit = exit_reason(v1::ExitReason::STORAGE);
    if (is_disk_full()) exit.mutable_exit_reason()->set_message("the disk is full");
    if (!is_disk_full()) write_checkpoint(attempt.job, any.step);
  }
  if (!exit.has_exit_reason()) referee_.saw_finish(attempt);
  if (uses_state(any.start.job()) && exit.exit_reason().kind() == v1::ExitReason::STOPPED) {
    if (!is_disk_full()) write_checkpoint(attempt.job, any.step);
    exit.Clear();
    exit.set_killed_by_worker(true);
  }
  for (const auto& [machine, process] : gang) end_rank(*machine, key_of(process->start), exit);
}

void World::take_step(const Gang& gang) {
  const v1::Job& job = gang[0].second->start.job();
  const int64_t steps = task_of(job).runs_user_program ? kStepsOfAProgram : training_steps(job);
  for (const auto& [machine, process] : gang) {
    const RankKey key = key_of(process->start);
    process->step = std::min(steps, process->step + 1);
    process->held_step = process->step;
    referee_.saw_step(key.attempt, process->step);
    v1::FromRank message;
    message.mutable_progress()->set_phase(v1::PHASE_STEP);
    message.mutable_progress()->set_step(process->step);
    message.mutable_progress()->set_summary(label_of(key.attempt));
    process->has_committed = uses_state(job);
    message.mutable_progress()->set_has_state(uses_state(job));
    if (process->start.snapshots().takes_snapshots() &&
        (!task_of(job).runs_user_program || uses_state(job))) {
      take_snapshot(*machine, *process);
      message.mutable_progress()->set_snapshot_step(process->step);
    }
    machine->worker->heard(key, message);
    if (task_of(job).runs_user_program && (is_restartable(job) || uses_state(job)) &&
        !std::exchange(process->has_asked_for_spare, true)) {
      message.set_imports_file("imports");
      machine->worker->heard(key, message);
    }
  }
  if (gang[0].second->step == steps) save_and_end(gang, true);
}

void World::take_snapshot(Machine& machine, const Process& process) {
  const v1::RankStart& start = process.start;
  const int first = start.rank() - start.local_rank();
  const SnapshotPart part =
      task_of(start.job()).runs_user_program
          ? SnapshotPart{.model_shard = start.rank(),
                         .model_shards = Mesh::of(start.plan()).size(),
                         .needs_copy = true}
          : snapshot_part(start.plan(), start.rank(), {first, first + start.local_world_size()});
  v1::SnapshotShard shard;
  *shard.mutable_attempt() = start.attempt();
  shard.set_rank(start.rank());
  shard.set_slot(static_cast<int>(process.step % kSnapshotSlots));
  shard.set_step(process.step);
  shard.set_model_shard(part.model_shard);
  shard.set_model_shards(part.model_shards);
  shard.set_parts(part.parts);
  const auto store = [&](Machine& holder) {
    if (std::none_of(holder.leases.begin(), holder.leases.end(),
                     [&](const v1::SnapshotLease& lease) { return is_kept(shard, lease); }))
      return;
    std::erase_if(holder.snapshots, [&](const v1::SnapshotShard& old) {
      const bool is_overwritten = old.rank() == shard.rank() && old.slot() == shard.slot() &&
                                  AttemptKey::of(old.attempt()) == AttemptKey::of(shard.attempt());
      if (is_overwritten) referee_.steps().saw_overwritten(holder.info.name(), old);
      return is_overwritten;
    });
    if (!fault(10)) holder.snapshots.push_back(shard);  // else it stays half-written
    holder.worker->holds(holder.snapshots);
  };
  store(machine);
  if (part.needs_copy && start.snapshots().has_copy_to())
    store(machines_.at(start.snapshots().copy_to().node()));
}

}  // namespace tlcoord::sim
