#include "worker/engine/checkpoint/snapshotter.h"

#include "common/base/text.h"
#include "common/plan/settings.h"
#include "proto/job/fault_tolerance.proto.h"
#include "worker/engine/checkpoint/snapshot_reader.h"

namespace tlcoord {
namespace {

// `auto` lets snapshots cost this share of the time. The time that they hold up training counts in full.
constexpr double kShareOfTime = 0.02;

struct CostRule {
  double background_weight;       // of the time that they take beside training
  double first_bytes_per_second;  // assumed until one has been timed
};
// A CPU's background work takes a core from the step, and fresh pages are slow.
constexpr CostRule kOnCpu = {1, 1e9};
// On a GPU the background work uses cores and a copy engine that the step leaves idle. This weight keeps them
// busy for at most 40% of the time.
constexpr CostRule kOnGpu = {0.05, 1e10};

const CostRule& cost_rule(const v1::Plan& plan) { return is_on_gpus(plan) ? kOnGpu : kOnCpu; }

SafetensorsMetadata metadata_of(const Manifest& manifest) { return {{kManifestKey, to_text(manifest)}}; }

SafetensorsMetadata longest_metadata(const Run& run) {
  Manifest manifest = run.manifest(INT64_MAX);
  manifest.loss_trend = {INT64_MAX, INT64_MAX};
  manifest.milestone = {INT64_MAX, INT64_MAX};
  return metadata_of(manifest);
}

SnapshotPart own_part(const Run& run) {
  const int first = run.start.rank() - run.start.local_rank();
  return snapshot_part(run.plan, run.start.rank(), {first, first + run.start.local_world_size()});
}

}  // namespace

Snapshotter::Snapshotter(const Run& run, Announce announce)
    : run_(run),
      orders_(run.start.snapshots()),
      announce_(std::move(announce)),
      every_(run.start.job().fault_tolerance().snapshot_every_steps()),
      part_(own_part(run)),
      writer_(run.device, is_on_gpus(run.plan), run.state,
              {snapshot_ownership(run.plan, run.start.rank(), part_), longest_metadata(run)},
              run.start.threads()) {
  for (Descriptor& slot : run.snapshot_files.slots)
    slots_.push_back(File::adopt(std::move(slot), "the snapshot's memory"));
  const CostRule& rule = cost_rule(run.plan);
  const int64_t bytes = shard_bytes(run.plan, run.state.layout()) / part_.parts;
  recent_costs_seconds_.fill(rule.background_weight * bytes / rule.first_bytes_per_second);
  pin_next_slot();
}

// The second slot is pinned only later. Until the first slot is complete on every rank, the worker still
// holds the snapshot that this attempt resumed from, and a node has the memory for only two snapshots.
void Snapshotter::pin_next_slot() {
  if (!is_on_gpus(run_.plan) || pinned_slots_ == std::ssize(slots_)) return;
  pinning_ = std::async(std::launch::async,
                        [this, slot = pinned_slots_++] { writer_.pin(slots_[slot], run_.notify); });
}

void Snapshotter::await(int64_t step) {
  const Time start = Clock::now();
  is_required_after(step) ? collect() : write_.await_copy();
  stalled_seconds_ += seconds_since(start);
}

void Snapshotter::collect() {
  if (!write_.is_started()) return;
  const Outcome outcome = write_.finish();
  const double cost =
      cost_rule(run_.plan).background_weight * outcome.seconds + std::exchange(stalled_seconds_, 0);
  recent_costs_seconds_ = {recent_costs_seconds_[1], cost};
  ++count_;
  total_seconds_ += cost;
  if (outcome.step == 0) return;  // its slot is tried again, and the other stays whole
  newest_step_ = outcome.step;
  next_slot_ = (next_slot_ + 1) % kSnapshotSlots;
  if (orders_.resume_from().empty()) pin_next_slot();
}

std::string Snapshotter::describe_cost() const {
  return fmt::format("{} took {:.2f}% of the time", count_of(count_, "snapshot"),
                     100 * total_seconds_ / seconds_since(began_));
}

bool Snapshotter::is_ready_for(int64_t step) {
  if (slots_.empty() || write_.is_running()) return false;
  collect();
  // `auto` spaces snapshots by fifty times their cost. Take the lower of the last two costs, so that one slow
  // snapshot does not delay the next for long.
  const double cost = std::min(recent_costs_seconds_[0], recent_costs_seconds_[1]);
  if (every_ > 0) return is_required_after(step);
  return !is_pending(pinning_) && kShareOfTime * seconds_since(last_taken_) >= cost;
}

void Snapshotter::take(int64_t step, Time since) {
  if (is_on_gpus(run_.plan) && next_slot_ == pinned_slots_) {
    pin_next_slot();
    if (every_ == 0) return;  // rather than hold up the next update until that is done
  }
  stalled_seconds_ = seconds_since(since);
  start_writing(step);
}

bool Snapshotter::take_at_once(int64_t step) {
  if (slots_.empty()) return false;
  collect();
  run_.groups.await_all();  // so that the other slot is whole everywhere
  start_writing(step);
  collect();
  return newest_step_ == step;
}

void Snapshotter::start_writing(int64_t step) {
  last_taken_ = Clock::now();
  write_.start([this, manifest = run_.manifest(step), slot = next_slot_,
                pinning = pinning_.share()](const auto& copied) {
    if (pinning.valid()) pinning.get();
    return write(slot, manifest, copied);
  });
}

Snapshotter::Outcome Snapshotter::write(int slot, const Manifest& manifest,
                                        const std::function<void()>& copied) {
  const int64_t step = manifest.step;
  const Time start = Clock::now();
  v1::SnapshotShard shard;
  *shard.mutable_attempt() = run_.start.attempt();
  shard.set_rank(run_.start.rank());
  shard.set_slot(slot);
  shard.set_model_shard(part_.model_shard);
  shard.set_model_shards(part_.model_shards);
  shard.set_parts(part_.parts);
  announce_(shard);
  try {
    writer_.write(slots_[slot], metadata_of(manifest), {.copied = copied, .abort = run_.groups.abort});
  } catch (const FileError& error) {
    run_.notify(fmt::format("warning: a snapshot on {} failed: {}", run_.start.node(), error.what()));
    return {0, seconds_since(start)};
  }
  shard.set_step(step);
  shard.set_bytes(slots_[slot].size());
  announce_(shard);
  if (part_.needs_copy) copier_.copy(shard, slots_[slot]);
  return {step, seconds_since(start)};
}

}  // namespace tlcoord
