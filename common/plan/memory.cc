#include "common/plan/memory.h"

#include "common/plan/activations.h"
#include "common/plan/settings.h"
#include "common/plan/shard_moves.h"
#include "common/plan/snapshots.h"
#include "proto/job/communication.proto.h"
#include "proto/job/memory.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kCommunicatorBytes = 512 << 20;  // 32 channels, each with rings and trees of 4 MiB buffers

void add_off_device(v1::Memory& memory, bool is_in_host_memory, int64_t bytes) {
  if (is_in_host_memory) {
    memory.set_offloaded(memory.offloaded() + bytes);
  } else {
    memory.set_disk(memory.disk() + bytes);
  }
  memory.set_host(memory.offloaded());
}

}  // namespace

v1::Memory count_state(const v1::Plan& plan, int stage) {
  const ParameterLayout layout = lay_out_parameters(plan, Coordinate().with(Axis::kPp, stage));
  v1::Memory memory;
  const Footprint whole_blocks = lay_out_shard_buffers(plan, layout).size;
  const int64_t trained = shards_weights(plan) ? size_of_zero_shard(plan, layout.segments) : layout.elements;
  const int64_t frozen_bytes =
      shards_weights(plan) ? size_of_zero_shard(plan, layout.frozen_segments) : layout.frozen_bytes;
  memory.set_parameters(trained * size_of(stored_dtype(plan)) + frozen_bytes + whole_blocks.weight_bytes);
  if (mode_of(plan) == Mode::kTraining) {
    const OptimizerLayout optimizer = lay_out_optimizer(plan, layout);
    const SyncMemory sync = lay_out_sync(plan, layout);
    if (optimizer.first_role == Role::kWeight)
      memory.set_parameters(memory.parameters() + optimizer.on_device() * kFloatBytes);
    const int64_t gradients = shards_gradients(plan) ? optimizer.elements : layout.elements;
    memory.set_gradients((gradients + sync.residual_elements()) * kFloatBytes +
                         whole_blocks.gradient_bytes() + sync.buffers * sync.buffer_bytes);
    memory.set_optimizer(2 * optimizer.on_device() * kFloatBytes);
    memory.set_state(shard_bytes(plan, layout));
    if (plan.offload() != v1::OFFLOAD_NONE)
      add_off_device(memory, plan.offload() == v1::OFFLOAD_CPU,
                     optimizer.roles() * optimizer.elements * kFloatBytes);
  }
  memory.set_total(memory.parameters() + memory.gradients() + memory.optimizer());
  return memory;
}

void count_memory(v1::Plan& plan, const std::vector<Program>& programs) {
  const ModelSpec model(plan.architecture());
  for (int stage = 0; stage < plan.pp(); ++stage) {
    v1::Memory memory = count_state(plan, stage);
    const ActivationLayout activations =
        lay_out_activations(plan, model, stage, {programs[stage].slots, programs[stage].boundary_buffers});
    memory.set_activations(activations.bytes);
    memory.set_total(memory.total() + activations.bytes);
    add_off_device(memory, is_on_gpus(plan), activations.offloaded_bytes);
    *plan.mutable_stages(stage)->mutable_memory() = memory;
  }
}

// The worst case for snapshots: a rank shares them with no other replica on its node. If no other replica has
// the same state, the node also holds the copies of another node's.
void count_copies(v1::Plan& plan, bool has_snapshots) {
  const int alike = replicas_differ(plan) ? 1 : data_ranks(plan);
  const int snapshots = has_snapshots ? kSnapshotSlots * (alike == 1 ? 2 : 1) : 0;
  for (v1::Stage& stage : *plan.mutable_stages()) {
    v1::Memory& memory = *stage.mutable_memory();
    memory.set_host(memory.offloaded() + ceil_div(memory.state(), alike) + snapshots * memory.state());
  }
}

int64_t peak_memory(const v1::Plan& plan) {
  int64_t peak = plan.elastic_bytes();
  for (const v1::Stage& stage : plan.stages()) peak = std::max(peak, stage.memory().total());
  return peak;
}

int64_t offloaded_bytes(const v1::Plan& plan) {
  int64_t most = 0;
  for (const v1::Stage& stage : plan.stages()) most = std::max(most, stage.memory().offloaded());
  return most;
}

void reserve_offloaded_bytes(v1::Plan& plan, int64_t bytes) {
  for (v1::Stage& stage : *plan.mutable_stages()) {
    v1::Memory& memory = *stage.mutable_memory();
    const int64_t more = std::max<int64_t>(0, bytes - memory.offloaded());
    memory.set_offloaded(memory.offloaded() + more);
    memory.set_host(memory.host() + more);
  }
}

int64_t communicator_bytes(const v1::Plan& plan) {
  if (!is_on_gpus(plan) || !plan.has_communication() || plan.communication().backend() == v1::BACKEND_PLUG_IN)
    return 0;
  // An elastic job may grow to have replicas, whatever its size now.
  const bool is_elastic = plan.elastic_bytes() > 0;
  const bool has_world = is_elastic || Mesh::of(plan).size() > 1;
  const bool has_two_data_groups =
      zero_shards(plan) > 1 && (zero_copies(plan) > 1 || (is_elastic && plan.zero_group() != 0));
  const bool sums_kv_gradients = kv_head_copies(plan) > 1 && mode_of(plan) == Mode::kTraining;
  int64_t communicators = std::ranges::count(
      std::array{has_world, is_elastic || data_ranks(plan) > 1, has_two_data_groups, plan.tp() > 1,
                 plan.pp() > 1, context_ranks(plan) > 1, has_tied_group(plan), sums_kv_gradients},
      true);
  if (expert_ranks(plan) > 1) {
    const bool has_copies = is_elastic || zero_copies(plan, WeightKind::kExpert) > 1;
    communicators +=
        std::ranges::count(std::array{true, zero_shards(plan, WeightKind::kExpert) > 1, has_copies}, true);
  }
  // Each group may have two more: within a node, and across nodes.
  if (plan.communication().algorithm() == v1::ALGORITHM_HIERARCHICAL) communicators *= 3;
  return communicators * kCommunicatorBytes;
}

int64_t device_memory_needed(const v1::Plan& plan) { return peak_memory(plan) + communicator_bytes(plan); }

}  // namespace tlcoord
