// Ranks that meet, step together, take snapshots, and fail for lack of a peer.

#include <csignal>

#include "common/plan/snapshots.h"
#include "tests/sim/world.h"

namespace tlcoord::sim {
namespace {

RankKey key_of(const v1::RankStart& start) { return {AttemptKey::of(start.attempt()), start.rank()}; }

v1::RankExit farewell(v1::Farewell::Kind kind) {
  v1::RankExit exit;
  exit.set_code(1);
  exit.mutable_farewell()->set_kind(kind);
  return exit;
}

}  // namespace

void World::start_rank(Machine& machine, const v1::RankStart& start) {
  const RankKey key = key_of(start);
  referee_.saw_start(start);
  const auto& shards = start.snapshots().resume_from();
  machine.processes[key] = {.start = start, .step = shards.empty() ? 0 : shards[0].shard().step()};
  std::vector<const v1::RankStart*> running;
  for (const auto& [other, process] : machine.processes) running.push_back(&process.start);
  Referee::check_machine(machine.info, running);

  v1::FromRank message;
  message.mutable_rendezvous()->add_wants("id");
  if (key.rank == 0) (*message.mutable_rendezvous()->mutable_puts())["id"] = label_of(key.attempt);
  machine.worker->started(key, 1);
  machine.worker->heard(key, message);
}

void World::signal_rank(Machine& machine, const RankKey& key, int signal) {
  v1::RankExit exit;
  exit.set_signal(signal);
  const Process& process = machine.processes.at(key);
  if (signal == SIGTERM && process.is_hung) return;
  end_rank(machine, key, signal == SIGTERM && process.has_met_peers ? farewell(v1::Farewell::STOPPED) : exit);
}

void World::end_rank(Machine& machine, const RankKey& key, const v1::RankExit& exit) {
  referee_.saw_end(key.attempt);
  after(up_to(fault(8) ? 3000 : 20), [this, &machine, key, exit] {
    if (machine.processes.erase(key) == 0) return;
    machine.worker->exited(key, exit);
    decide(machine);
  });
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
      take_step(gang);
    } else if (referee_.has_ended_rank(attempt) || below(100) == 0) {  // at once, or at communication.timeout
      referee_.saw_harm(attempt);
      if (!referee_.has_finished(attempt))
        end_rank(*machine, key_of(process->start), farewell(v1::Farewell::PEER));
    }
  }
  for (auto& [name, machine] : machines_) decide(machine);
}

void World::take_step(const Gang& gang) {
  for (const auto& [machine, process] : gang) {
    const RankKey key = key_of(process->start);
    const bool is_last = ++process->step == process->start.job().train().steps();
    referee_.saw_step(key.attempt, process->step, is_last);
    v1::FromRank message;
    message.mutable_progress()->set_phase(v1::PHASE_TRAINING);
    message.mutable_progress()->set_step(process->step);
    message.mutable_progress()->set_summary(label_of(key.attempt));
    if (process->start.snapshots().takes_snapshots() && !is_last) {
      take_snapshot(*machine, *process);
      message.mutable_progress()->set_snapshot_step(process->step);
    }
    machine->worker->heard(key, message);
    if (is_last) end_rank(*machine, key, {});
  }
}

void World::take_snapshot(Machine& machine, const Process& process) {
  const v1::RankStart& start = process.start;
  const int first = start.rank() - start.local_rank();
  const SnapshotPart part =
      snapshot_part(start.plan(), start.rank(), {first, first + start.local_world_size()});
  v1::SnapshotShard shard;
  *shard.mutable_attempt() = start.attempt();
  shard.set_rank(start.rank());
  shard.set_slot(static_cast<int>(process.step % kSnapshotSlots));
  shard.set_step(process.step);
  shard.set_cell(part.cell);
  shard.set_cells(part.cells);
  shard.set_parts(part.parts);
  const auto store = [&](Machine& holder) {
    if (std::none_of(holder.leases.begin(), holder.leases.end(),
                     [&](const v1::SnapshotLease& lease) { return is_kept(shard, lease); }))
      return;
    std::erase_if(holder.snapshots, [&](const v1::SnapshotShard& old) {
      return old.rank() == shard.rank() && old.slot() == shard.slot() &&
             AttemptKey::of(old.attempt()) == AttemptKey::of(shard.attempt());
    });
    if (!fault(10)) holder.snapshots.push_back(shard);  // else it stays half-written
    holder.worker->holds(holder.snapshots);
  };
  store(machine);
  if (part.needs_copy && start.snapshots().has_copy_to())
    store(machines_.at(start.snapshots().copy_to().node()));
}

}  // namespace tlcoord::sim
