// The prepare and save steps, health checks, uploads, and the output folders that they and the ranks write
// to.

#include "proto/job/data.proto.h"
#include "tests/sim/world.h"

namespace tlcoord::sim {

void World::start_errand(Machine& machine, const v1::Errand& errand) {
  const AttemptKey key = AttemptKey::of(errand.id());
  machine.errands.insert(key);
  after(up_to(fault(8) ? 3000 : 50), [this, &machine, key, errand] {
    if (machine.errands.erase(key) == 0) return;
    v1::ErrandReport news;
    if (errand.has_save()) {
      *news.mutable_result() = save(errand);
    } else if (errand.has_check()) {
      *news.mutable_result()->mutable_check() = check(machine, errand.check());
    } else {
      news.mutable_result()->set_outcome(v1::ErrandResult::DONE);
      news.mutable_result()->mutable_preparation()->set_sequence_length(
          errand.job().data().sequence_length());
    }
    machine.worker->heard_from_errand(key, news);
    machine.worker->errand_exited(key, "it exited");
    decide(machine);
  });
}

v1::CheckResult World::check(const Machine& machine, const v1::CheckOrders& orders) const {
  v1::CheckResult result;
  for (const v1::CheckOrders::Gpu& gpu : orders.gpus()) {
    v1::DeviceCheck& device = *result.add_devices();
    device.set_gpu_id(gpu.id());
    if (gpu.is_in_use()) device.set_why_skipped("in use");
    // No two faults give the same wrong bits.
    if (gpu.id() == 0 && now_ < machine.is_faulty_until)
      device.set_step_checksum(checksum(machine.info.name()));
  }
  return result;
}

void World::start_unpacking(Machine& machine, const v1::SessionOrders& orders) {
  machine.unpackings.insert(orders.id());
  after(up_to(fault(8) ? 3000 : 50), [this, &machine, orders, starts = machine.starts] {
    if (machine.starts != starts || machine.unpackings.erase(orders.id()) == 0) return;
    bool is_cut_off = fault(4);
    try {
      is_cut_off |= !coordinate(
          [&](Cluster& cluster, Effects& effects) { cluster.choose_folder_to_fetch(orders, effects); });
    } catch (const Error& error) {
      if (error.what() != std::string_view("the attempt is over")) throw;
      is_cut_off = true;
    }
    if (!machine.worker) return;
    if (!is_cut_off) machine.unpacked.insert(orders.folder());
    machine.worker->session_ended(orders.id(), is_cut_off ? std::nullopt : std::optional<std::string>(""),
                                  now_);
    decide(machine);
  });
}

v1::ErrandResult World::save(const v1::Errand& errand) {
  const std::string& job = errand.id().job();
  const auto& shards = errand.save().snapshots().resume_from();
  const auto is_there = [&](const v1::ShardLocation& location) {
    return std::ranges::any_of(machines_.at(location.holder().node()).snapshots,
                               [&](const v1::SnapshotShard& shard) {
                                 return shard.SerializeAsString() == location.shard().SerializeAsString();
                               });
  };
  v1::ErrandResult result;
  if (!std::ranges::all_of(shards, is_there)) {
    result.set_error("a holder does not answer");
  } else if (is_disk_full()) {
    result.set_outcome(v1::ErrandResult::STORAGE);
    result.set_error("the disk is full");
  } else {
    result.set_outcome(v1::ErrandResult::DONE);
    if (!shards.empty()) write_checkpoint(job, shards[0].shard().step());
  }
  referee_.steps().saw_save_step(job, result.outcome(), !shards.empty());
  result.set_checkpoint_step(folders_[job].checkpoint_step);
  return result;
}

void World::write_checkpoint(const std::string& job, int64_t step) {
  int64_t& newest = folders_[job].checkpoint_step;
  newest = std::max(newest, step);
  referee_.steps().saw_checkpoint(job, newest);
}

}  // namespace tlcoord::sim
