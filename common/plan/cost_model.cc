#include "common/plan/cost_model.h"

#include <cmath>

#include "common/plan/attention.h"
#include "common/plan/buckets.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/job_sizes.h"
#include "proto/job/communication.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr double kAdapterSlowness = 2.5;  // LoRA's thin matmuls are bound by memory
constexpr double kMostHidden = 0.8;       // of a transfer that runs beside kernels, since it slows them down
constexpr double kColumnParallelShare = 0.6;  // of a layer's weights

// Under expert parallelism, a layer waits for the rank whose experts got most tokens.
constexpr double kUsualExpertImbalance = 1.15;
// The first turn's rows arrive, and the last turn's results leave, with no matmul beside them.
constexpr double kExposedShareOfTurns = 1.0 / 3;

// The share of the gradients' bytes that is sent after compression.
double wire_share(const v1::Plan& plan) {
  constexpr int64_t kSample = Encoding::kLargestSparseBlock;
  if (plan.communication().compression().type() == v1::CODEC_POWER_SGD)
    return std::min(1.0, 2.0 * plan.communication().compression().rank() / plan.architecture().hidden_size());
  const Bucket bucket{.is_compressed = compresses_gradients(plan)};
  return static_cast<double>(encoding_of(plan, bucket, kSample).bytes()) / (4 * kSample);
}

struct PassSeconds {
  double forward = 0;
  double backward = 0;
};

// Of one token's attention on a GPU. The forward pass has two matmuls, and the backward pass five.
PassSeconds gpu_attention_seconds(const v1::Plan& plan, const Rates& rates, const BlockCost& blocks) {
  constexpr double kFusedShareOfMatmulRate = 0.8;
  // The bytes that a score and its gradient move to and from memory.
  constexpr double kChunkedForwardBytes = 16;
  constexpr double kChunkedBackwardBytes = 30;
  constexpr double kDeterministicBackwardBytes = 4;  // except on a B200, whose kernel stores none
  // Only cuDNN skips the scores outside a sliding window.
  const bool is_fused = uses_cudnn(plan);
  const ScoreCost& work = is_fused ? blocks.windowed : blocks.causal;
  const double matmul = 2 * work.multiply_adds / plan.tp() / rates.flops;
  const double per_byte = work.scores / plan.tp() / rates.memory;
  if (!is_fused)
    return {2 * matmul + kChunkedForwardBytes * per_byte, 5 * matmul + kChunkedBackwardBytes * per_byte};
  const bool stores_scores = !plan.is_nondeterministic() && plan.compute_capability() / 10 != 10;
  return {
      2 * matmul / kFusedShareOfMatmulRate,
      5 * matmul / kFusedShareOfMatmulRate + (stores_scores ? kDeterministicBackwardBytes * per_byte : 0)};
}

// The ranks of one collective.
struct Group {
  double members = 1;
  int stride = 1;  // how far apart the ranks of the nearest two are
  int reach = 1;   // they lie within an aligned run of this many ranks
};

class CostModel {
 public:
  CostModel(const v1::Job& job, const v1::Plan& plan, const Rates& rates)
      : plan_(plan),
        mesh_(Mesh::of(plan)),
        rates_(rates),
        trains_(mode_of(plan) == Mode::kTraining),
        element_bytes_(size_of(working_dtype(plan))),
        samples_(trains_ ? 1.0 * ceil_div(global_batch_size(job), plan.dp()) / plan.micro_batches()
                         : plan.micro_batch_size()),
        tokens_(samples_ * plan.sequence_length() / context_ranks(plan)),
        hidden_bytes_(tokens_ * plan.architecture().hidden_size() * element_bytes_),
        sequence_shards_(plan.sequence_parallel() ? plan.tp() : 1) {}

  // The slowest stage sets the pace, and waits while the first micro-batch comes and the last one goes.
  StepCost step(const std::vector<StageBlocks>& stages) const {
    StepCost slowest;
    double all_stages = 0;
    for (const StageBlocks& blocks : stages) {
      const StepCost cost = micro_batch_on(blocks);
      all_stages += blocks.alike * cost.seconds();
      if (cost.seconds() > slowest.seconds()) slowest = cost;
    }
    const int count = plan_.micro_batches();
    const int chunks = virtual_stages(plan_);
    const double shrinking = defers_weight_gradients() ? 3 : chunks;
    const double one_way_through = (shrinking == chunks ? 1 : 2.0 / 3) * all_stages;
    StepCost cost = slowest;
    for (double& part : cost.parts) part *= count;
    cost.parts[StepCost::kBubble] =
        std::max((all_stages - slowest.seconds()) / shrinking,
                 one_way_through - cost.seconds() + (count - 1) * slowest.seconds() / shrinking);
    if (trains_)
      add_update(std::ranges::max(stages, {}, [](const StageBlocks& each) { return each.trained.all(); }),
                 2 * kernel_seconds(slowest) / 3, cost);
    return cost;
  }

 private:
  static double kernel_seconds(const StepCost& cost) {
    return cost.parts[StepCost::kCompute] + cost.parts[StepCost::kAttention] +
           cost.parts[StepCost::kRecompute];
  }

  bool defers_weight_gradients() const {
    return splits_backward(plan_.schedule()) && !has_frozen_weights(plan_);
  }

  Group along(Axis axis) const { return {1.0 * mesh_.size(axis), mesh_.stride(axis), mesh_.reach(axis)}; }

  // So many neighbours among the data ranks of a kind of weight.
  Group data_ranks_of(int count, WeightKind kind) const {
    const int replicas = count / context_ranks(plan_);
    const int stride = mesh_.stride(Axis::kDp) * (kind == WeightKind::kExpert ? mesh_.ep : 1);
    const Group across{1.0 * replicas, stride, stride * replicas};
    const Group within = along(Axis::kCp);
    if (within.members == 1) return across;
    if (replicas == 1) return within;
    return {across.members * within.members, std::min(across.stride, within.stride),
            std::max(across.reach, within.reach)};
  }

  Group zero_group(WeightKind kind) const { return data_ranks_of(zero_shards(plan_, kind), kind); }

  bool is_local(const Group& group) const {
    return mesh_.size() <= rates_.ranks_per_node || rates_.ranks_per_node % group.reach == 0;
  }

  const Link& link_of(const Group& group) const { return is_local(group) ? rates_.link : rates_.network; }

  // Of an all-gather or a reduce-scatter whose whole tensor has `bytes`. An all-reduce is both.
  double one_round(const Group& group, double bytes) const {
    Link link = link_of(group);
    if (is_on_gpus(plan_) && !is_local(group)) {
      // NCCL's rings leave a node through the network adapters of all of its members.
      const double on_a_node =
          std::clamp<double>(1.0 * rates_.ranks_per_node / group.stride, 1, group.members);
      link.bytes_per_second = std::max(
          link.bytes_per_second, std::min(rates_.link.bytes_per_second, on_a_node * link.bytes_per_second));
    }
    return std::log2(group.members) * link.latency_seconds +
           bytes * (group.members - 1) / group.members / link.bytes_per_second;
  }

  // What a rank waits for of a transfer that runs beside kernels. On a CPU the two take the same cores.
  double exposed(double transfer, double kernels) const {
    return is_on_gpus(plan_) ? transfer - std::min(kMostHidden * transfer, kernels) : transfer;
  }

  double exposed_collective(double transfer, double kernels) const {
    return plan_.communication().overlap() ? exposed(transfer, kernels) : transfer;
  }

  // Of a micro-batch, given the multiply-adds for one token before TP divides them.
  double matmul_seconds(double multiply_adds) const {
    return 2 * tokens_ * multiply_adds / plan_.tp() / rates_.flops;
  }

  // Above 1 where CP ranks are filled up with heads of zeros.
  double head_padding() const {
    const HeadCounts own = heads_on_tp_rank(plan_);
    const int cp = context_ranks(plan_);
    return 1.0 * own.on_cp_rank(cp).heads * cp / own.heads;
  }

  StepCost micro_batch_on(const StageBlocks& blocks) const {
    StepCost cost;
    const double forward = add_kernels(blocks, cost);
    add_tp_collectives(blocks, cost);
    if (context_ranks(plan_) > 1) add_all_to_alls(blocks, cost);
    if (mesh_.ep > 1) add_ep_all_to_alls(blocks, cost);
    if (shards_gradients(plan_)) add_shard_moves(blocks, cost);
    const double boundary_bytes = hidden_bytes_ / sequence_shards_;
    if (checkpointing_of(plan_) == Checkpointing::kOffload) {
      const double one_way =
          blocks.layer_count * boundary_bytes / (is_on_gpus(plan_) ? rates_.host : rates_.disk);
      cost.parts[StepCost::kOffload] = exposed(one_way, forward) + exposed(one_way, 3 * forward);
    }
    const Link& link = link_of(along(Axis::kPp));
    const int ends = (blocks.stage == 0 ? 1 : 0) + (blocks.stage == plan_.pp() - 1 ? 1 : 0);
    cost.parts[StepCost::kTransfers] = (trains_ ? 2 : 1) * (2 * virtual_stages(plan_) - ends) *
                                       (link.latency_seconds + boundary_bytes / link.bytes_per_second / 2);
    return cost;
  }

  // Returns the seconds of the layers' forward pass.
  double add_kernels(const StageBlocks& blocks, StepCost& cost) const {
    const BlockCost& layers = blocks.layers;
    const double elementwise =
        tokens_ * (layers.replicated_traffic / sequence_shards_ + layers.sharded_traffic / plan_.tp()) *
        element_bytes_ / rates_.cache;
    // A CPU's attention runs at the rate of its matmuls.
    const PassSeconds attention =
        is_on_gpus(plan_) ? gpu_attention_seconds(plan_, rates_, layers) : PassSeconds();
    const double attended_tokens = head_padding() * tokens_;
    const double cpu_attention_work =
        is_on_gpus(plan_) ? 0 : 2 * head_padding() * layers.causal.multiply_adds;
    const double waits_for_experts = mesh_.ep > 1 ? (kUsualExpertImbalance - 1) * layers.expert_work : 0;
    // Starting an expert's two matmuls takes about half as long as a whole dense block's kernels.
    const double launches = layers.blocks + layers.experts / mesh_.ep / 2;
    const double forward = matmul_seconds(layers.matmul_work + waits_for_experts + cpu_attention_work +
                                          kAdapterSlowness * layers.adapter_weights) +
                           elementwise + launches * rates_.block_seconds;
    const double ends_forward =
        matmul_seconds(blocks.ends.matmul_work + kLookupWork * blocks.ends.embedding_lookups);
    const double weight_traffic =
        (blocks.trained.all() * (trains_ ? 2 * element_bytes_ + 8 : element_bytes_) +
         blocks.frozen.all() * (trains_ ? 2 : 1) * size_of(frozen_dtype(plan_))) /
        rates_.memory;
    // A backward pass is twice the work of a forward pass.
    double& compute = cost.parts[StepCost::kCompute] =
        (trains_ ? 3 : 1) * (forward + ends_forward) + weight_traffic;
    if (trains_ && has_frozen_weights(plan_))  // frozen weights need no matmul for their gradient
      compute -= matmul_seconds(layers.matmul_work + blocks.ends.matmul_work);
    if (defers_weight_gradients()) compute += elementwise / 2;  // it copies each dy
    cost.parts[StepCost::kAttention] =
        attended_tokens * (attention.forward + (trains_ ? attention.backward : 0));

    const double layers_forward = forward + attended_tokens * attention.forward;
    const Checkpointing checkpointing = checkpointing_of(plan_);
    if (checkpointing == Checkpointing::kSelective) cost.parts[StepCost::kRecompute] = elementwise / 3;
    if (checkpointing >= Checkpointing::kFull)
      cost.parts[StepCost::kRecompute] = layers_forward - matmul_seconds(layers.spared_matmul_work);
    return layers_forward;
  }

  void add_tp_collectives(const StageBlocks& blocks, StepCost& cost) const {
    const BlockCost& layers = blocks.layers;
    // Under sequence parallelism, each round also copies a rank's rows to or from the whole tensor.
    const double copy = plan_.sequence_parallel() ? 2 * hidden_bytes_ / plan_.tp() / rates_.cache : 0;
    const double round = one_round(along(Axis::kTp), hidden_bytes_) + copy;
    double& seconds = cost.parts[StepCost::kTpCollectives] =
        2 * round * (layers.forward_all_reduces + blocks.ends.forward_all_reduces);
    if (!trains_) return;
    seconds += 2 * round * blocks.ends.backward_all_reduces;
    // The column-parallel layers' collectives run beside their matmuls. Sequence parallelism adds a gather of
    // the row-parallel layers' gradient, which runs alone.
    const double column_matmul = kColumnParallelShare * matmul_seconds(layers.matmul_work);
    const bool has_weight_gradients = !has_frozen_weights(plan_) && !defers_weight_gradients();
    const double beside =
        column_matmul * ((has_weight_gradients ? 1 : 0) + (plan_.sequence_parallel() ? 1 : 0));
    seconds += exposed_collective(2 * round * layers.backward_all_reduces, beside);
    if (plan_.sequence_parallel()) seconds += round * layers.backward_all_reduces;
    if (checkpointing_of(plan_) >= Checkpointing::kFull)
      cost.parts[StepCost::kRecompute] +=
          2 * round * (layers.forward_all_reduces - layers.spared_all_reduces);
  }

  // A pass through a layer has one all-to-all before attention and one after it.
  void add_all_to_alls(const StageBlocks& blocks, StepCost& cost) const {
    const Group group = along(Axis::kCp);
    const Link& link = link_of(group);
    const HeadCounts dealt = heads_on_tp_rank(plan_).on_cp_rank(context_ranks(plan_));
    const double bytes = group.members * tokens_ * (dealt.in_qkv() + dealt.heads) *
                         plan_.architecture().head_dim() * element_bytes_;
    const double pass =
        blocks.layer_count * (2 * link.latency_seconds + 2 * bytes / rates_.cache +
                              bytes * (group.members - 1) / group.members / link.bytes_per_second);
    cost.parts[StepCost::kCpAllToAlls] = (trains_ ? 2 : 1) * pass;
    if (checkpointing_of(plan_) >= Checkpointing::kFull) cost.parts[StepCost::kRecompute] += pass;
  }

  // The forward pass sends the routed rows out and back. The backward pass sends them out again, with their
  // gradients, and one result back.
  void add_ep_all_to_alls(const StageBlocks& blocks, StepCost& cost) const {
    const BlockCost& layers = blocks.layers;
    const Group group{1.0 * mesh_.ep, mesh_.stride(Axis::kDp), mesh_.stride(Axis::kDp) * mesh_.ep};
    const Link& link = link_of(group);
    const double bytes = tokens_ * layers.routed_elements * element_bytes_ * (mesh_.ep - 1) / mesh_.ep;
    const double transfers =
        (trains_ ? 5 : 2) * (kUsualExpertImbalance * bytes / link.bytes_per_second +
                             layers.sparse_blocks * link.latency_seconds / kExposedShareOfTurns);
    const double beside = (trains_ ? 3 : 1) * matmul_seconds(layers.expert_work);
    cost.parts[StepCost::kEpAllToAlls] =
        kExposedShareOfTurns * transfers + exposed_collective((1 - kExposedShareOfTurns) * transfers, beside);
  }

  // What ZeRO-2 and ZeRO-3 do for every micro-batch.
  void add_shard_moves(const StageBlocks& blocks, StepCost& cost) const {
    const int backward_passes = defers_weight_gradients() ? 2 : 1;
    double reductions = 0;
    double gathers = 0;
    for (const WeightKind kind : {WeightKind::kDense, WeightKind::kExpert}) {
      const bool is_dense = kind == WeightKind::kDense;
      const Group group = zero_group(kind);
      const double calls = is_dense ? blocks.layers.blocks + 1 : std::max(1.0, blocks.layers.sparse_blocks);
      const auto move_all = [&](double bytes) {
        return bytes > 0 ? calls * one_round(group, bytes / calls) : 0;
      };
      const double tied =
          is_dense && plan_.pp() == 1 ? blocks.tied_weights : 0;  // which move for both of their blocks
      const double trained = blocks.trained.of(kind) + (has_frozen_weights(plan_) ? 0 : tied);
      const double frozen = blocks.frozen.of(kind) + (has_frozen_weights(plan_) ? tied : 0);
      const double gradient_bytes = kFloatBytes * trained;
      const double weight_bytes =
          shards_weights(plan_) ? trained * element_bytes_ + frozen * size_of(frozen_dtype(plan_)) : 0;
      reductions += backward_passes * move_all(gradient_bytes);
      gathers += (1 + backward_passes) * move_all(weight_bytes);
      // A rank clears each block's gradients, adds up its own part, and copies its part of the weights.
      cost.parts[StepCost::kGradientReduction] +=
          backward_passes * gradient_bytes * (1 + 3 / group.members) / rates_.memory;
      cost.parts[StepCost::kWeightGathers] +=
          (1 + backward_passes) * 2 * weight_bytes / group.members / rates_.memory;
    }
    const double exposed_share =
        exposed_collective(reductions + gathers, kernel_seconds(cost)) / (reductions + gathers);
    cost.parts[StepCost::kGradientReduction] += exposed_share * reductions;
    cost.parts[StepCost::kWeightGathers] += exposed_share * gathers;
  }

  // The collectives that a step makes once for `weights` of this kind. Returns the seconds of those that can
  // run beside the last backward pass, and adds the others.
  double add_step_collectives(double weights, WeightKind kind, StepCost& cost) const {
    if (weights == 0) return 0;
    const Group everyone = data_ranks_of(data_ranks(plan_, kind), kind);
    const bool gathers = plan_.communication().sync() == v1::SYNC_ALL_GATHER;
    const double bytes = kFloatBytes * weights * wire_share(plan_) * (gathers ? everyone.members / 2 : 1);
    if (!shards_optimizer(plan_)) return 2 * one_round(everyone, bytes);

    const Group group = zero_group(kind);
    const Group copies{1.0 * zero_copies(plan_, kind), group.reach, everyone.reach};
    const double between_copies = 2 * one_round(copies, kFloatBytes * weights / group.members);
    if (!shards_weights(plan_))
      cost.parts[StepCost::kWeightGathers] += one_round(group, element_bytes_ * weights);
    if (!shards_gradients(plan_)) return one_round(group, bytes) + between_copies;
    cost.parts[StepCost::kGradientReduction] += between_copies;
    return 0;
  }

  void add_update(const StageBlocks& blocks, double last_backward, StepCost& cost) const {
    const double reduction = add_step_collectives(blocks.trained.dense, WeightKind::kDense, cost) +
                             add_step_collectives(blocks.trained.expert, WeightKind::kExpert, cost);
    cost.parts[StepCost::kGradientReduction] += exposed_collective(reduction, last_backward);
    if (has_tied_group(plan_))
      cost.parts[StepCost::kTransfers] +=
          kFloatBytes * blocks.tied_weights / zero_shards(plan_) / link_of(along(Axis::kPp)).bytes_per_second;

    const double updated = blocks.trained.in_a_zero_shard(plan_);
    cost.parts[StepCost::kUpdate] = 36 * updated / rates_.memory;
    // The link to the host carries both directions at once, and a disk does not.
    const double state_bytes = (stored_dtype(plan_) == DType::kFloat32 ? 2 : 3) * kFloatBytes * updated;
    if (plan_.offload() == v1::OFFLOAD_CPU)
      cost.parts[StepCost::kOffload] += exposed(state_bytes / rates_.host, cost.parts[StepCost::kUpdate]);
    if (plan_.offload() == v1::OFFLOAD_DISK) cost.parts[StepCost::kOffload] += 2 * state_bytes / rates_.disk;
  }

  const v1::Plan& plan_;
  Mesh mesh_;
  const Rates& rates_;
  bool trains_;
  double element_bytes_;
  // Of an average micro-batch. The tokens and their hidden states are one CP rank's.
  double samples_;
  double tokens_;
  double hidden_bytes_;
  double sequence_shards_;
};

}  // namespace

StepCost predict_step(const v1::Job& job, const v1::Plan& plan, const Rates& rates,
                      const std::vector<StageBlocks>& stages) {
  return CostModel(job, plan, rates).step(stages);
}

StepCost predict_step(const v1::Job& job, const v1::Plan& plan) {
  return predict_step(job, plan, rates_for(job, plan), distinct_stages(plan, ModelSpec(plan.architecture())));
}

}  // namespace tlcoord
