#include "worker/engine/checkpoint/live_state.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/plan/ownership.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

struct Holding {
  uint64_t model_shard = 0;
  StateLabel label;
};

// The ranks of one model shard.
struct Replicas {
  std::vector<int> sources;
  std::vector<int> receivers;
};

std::map<uint64_t, Replicas> replicas_at(int64_t step, const std::vector<Holding>& holdings) {
  std::map<uint64_t, Replicas> by_shard;
  for (int rank = 0; rank < std::ssize(holdings); ++rank) {
    Replicas& replicas = by_shard[holdings[rank].model_shard];
    (holdings[rank].label.step == step ? replicas.sources : replicas.receivers).push_back(rank);
  }
  return by_shard;
}

// The newest step at which every model shard is held by some survivor, or 0 if there is no such step.
// Survivors can be a step apart, if the failure came during the all-reduce that ends a step.
int64_t newest_whole_step(const std::vector<Holding>& holdings) {
  std::set<int64_t, std::greater<>> steps;
  for (const Holding& holding : holdings) steps.insert(holding.label.step);
  const auto has_source = [](const auto& entry) { return !entry.second.sources.empty(); };
  for (const int64_t step : steps) {
    if (std::ranges::all_of(replicas_at(step, holdings), has_source)) return step;
  }
  return 0;
}

// The receivers are spread evenly over the sources.
int source_of(const Replicas& replicas, int receiver) {
  return replicas.sources[place_of(receiver, replicas.receivers) % replicas.sources.size()];
}

}  // namespace

ModelState& LiveState::open(Device& device, const v1::Plan& plan, int rank) {
  const uint64_t model_shard = model_shard_fingerprint(plan, Mesh::of(plan).coordinate_of(rank));
  if (label_.step > 0 && model_shard == model_shard_) {
    model_->reassign(plan, rank);
    return *model_;
  }
  remove_label();
  model_.reset();  // first, since the device has room for only one
  model_ = std::make_unique<ModelState>(device, plan, rank);
  model_shard_ = model_shard;
  return *model_;
}

void LiveState::label(const Run& run, int64_t step) {
  if (has_residuals(run.plan)) return;  // they change throughout a step, and no replica has a lost rank's
  label_ = {step, run.loss_trend, run.milestone, Mesh::of(run.plan).sizes, run.plan.micro_batch_size()};
}

std::optional<LiveState::Resumption> LiveState::resume(const Run& run) {
  const std::vector<Holding> holdings = run.groups.gather(Holding{model_shard_, label_});
  const int64_t step = newest_whole_step(holdings);
  const std::map<uint64_t, Replicas> by_shard = replicas_at(step, holdings);
  model_shards_ = static_cast<int>(by_shard.size());
  if (step == 0) return std::nullopt;

  const Replicas& replicas = by_shard.at(model_shard_);
  const int rank = run.start.rank();
  if (label_.step != step) {
    remove_label();
    model_->receive_from(source_of(replicas, rank), run.groups.world());
  } else {
    std::vector<int> receivers = replicas.receivers;
    std::erase_if(receivers, [&](int receiver) { return source_of(replicas, receiver) != rank; });
    // Offloaded state is written back as it passes through the device, which an abort could cut short.
    if (!receivers.empty() && run.plan.offload() != v1::OFFLOAD_NONE) remove_label();
    if (!receivers.empty()) model_->send_to(receivers, run.groups.world());
    label_ = holdings[rank].label;
  }

  const auto has_step = [&](const Holding& holding) { return holding.label.step == step; };
  const auto first = std::ranges::find_if(holdings, has_step);
  Resumption resumption{run.manifest(step), static_cast<int>(std::ranges::count_if(holdings, has_step)),
                        static_cast<int>(first - holdings.begin())};
  resumption.manifest.loss_trend = first->label.loss_trend;
  resumption.manifest.milestone = first->label.milestone;
  resumption.manifest.mesh = first->label.mesh;
  resumption.manifest.micro_batch_size = first->label.micro_batch_size;
  return resumption;
}

v1::Survivor LiveState::describe() const {
  v1::Survivor survivor;
  survivor.set_step(label_.step);
  survivor.set_model_shard(model_shard_);
  survivor.set_model_shards(model_shards_);
  return survivor;
}

}  // namespace tlcoord
