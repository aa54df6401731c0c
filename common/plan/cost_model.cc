#include "common/plan/cost_model.h"

#include <cmath>

#include "common/model/model_spec.h"
#include "common/plan/attention.h"
#include "common/plan/buckets.h"
#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "common/spec/gpu_models.h"
#include "common/spec/job_sizes.h"
#include "proto/job.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr double kShareOfPeak = 0.65;     // that a GPU's matmuls, memory and links reach
constexpr double kAdapterSlowness = 2.5;  // LoRA's thin matmuls are bound by memory
constexpr int kGpusInANode = 8;
constexpr double kDiskBytesPerSecond = 1.5e9;

struct Link {
  double bytes_per_second;
  double latency_seconds;
};

// What one rank achieves.
struct Rates {
  double flops;
  double memory;  // bytes a second, of what no cache holds
  double cache;   // of activations
  double host;    // to and from its memory
  double disk;
  double block_seconds;  // to launch the kernels of one block of a layer
  Link link;
  Link network;
  int ranks_per_node;
};

Rates usual_rates(const v1::Job& job, const v1::Plan& plan) {
  if (!is_on_gpus(plan)) {
    const double threads = std::max(1, job.resources().threads_per_rank());
    const Link gloo{.bytes_per_second = 1.2e9, .latency_seconds = 5e-5};
    const Link shared_memory{.bytes_per_second = 4e9, .latency_seconds = 1e-5};
    const Link within_node = job.communication().backend() == v1::BACKEND_AUTO ? shared_memory : gloo;
    return {.flops = 6.8e10 * threads,
            .memory = 1.4e10,
            .cache = 1.5e10 * threads,
            .host = 1e10,
            .disk = kDiskBytesPerSecond,
            .block_seconds = 1.5e-5,
            .link = within_node,
            .network = gloo,
            .ranks_per_node = INT32_MAX};
  }
  const GpuModel& gpu = assumed_gpu_model(job.hardware().gpu());
  const double teraflops = working_dtype(plan) == DType::kBFloat16 ? gpu.bf16_teraflops : gpu.fp32_teraflops;
  const double memory = kShareOfPeak * 1e9 * gpu.memory_gb_per_second;
  return {.flops = kShareOfPeak * 1e12 * teraflops,
          .memory = memory,
          .cache = memory,
          .host = 2e10,
          .disk = kDiskBytesPerSecond,
          .block_seconds = 2e-5,
          .link = {.bytes_per_second = kShareOfPeak * 1e9 * gpu.link_gb_per_second, .latency_seconds = 5e-6},
          .network = {.bytes_per_second = kShareOfPeak * 5e10, .latency_seconds = 1.5e-5},
          .ranks_per_node = kGpusInANode};
}

Rates rates_for(const v1::Job& job, const v1::Plan& plan) {
  Rates rates = usual_rates(job, plan);
  const v1::Hardware& stated = job.hardware();
  const auto take = [](double peak, double& rate) {
    if (peak > 0) rate = kShareOfPeak * peak;
  };
  take(1e12 * stated.teraflops(), rates.flops);
  take(stated.memory_bytes_per_second(), rates.memory);
  take(stated.memory_bytes_per_second(), rates.cache);
  take(stated.link_bytes_per_second(), rates.link.bytes_per_second);
  take(stated.network_bytes_per_second(), rates.network.bytes_per_second);
  for (const int count : {stated.ranks_per_node(), job.resources().ranks_per_node()}) {
    if (count > 0) rates.ranks_per_node = count;
  }
  return rates;
}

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

// What a stage runs.
struct StageBlocks {
  BlockCost layers;
  BlockCost ends;  // the embedding and the head
  double layer_count = 0;
  // On one rank.
  double trained_weights = 0;
  double frozen_weights = 0;
};

class CostModel {
 public:
  CostModel(const v1::Job& job, const v1::Plan& plan, const ModelSpec& model)
      : plan_(plan),
        model_(model),
        mesh_(Mesh::of(plan)),
        rates_(rates_for(job, plan)),
        trains_(mode_of(plan) == Mode::kTraining),
        element_bytes_(size_of(working_dtype(plan))),
        samples_(trains_ ? 1.0 * ceil_div(global_batch_size(job), plan.dp()) / plan.micro_batches()
                         : plan.micro_batch_size()),
        tokens_(samples_ * plan.sequence_length()),
        hidden_bytes_(tokens_ * model.hidden_size() * element_bytes_) {}

  // The slowest stage sets the pace, and waits while the first micro-batch comes and the last one goes.
  StepCost step() const {
    StepCost slowest;
    double all_stages = 0;
    double most_weights = 0;
    for (int stage = 0; stage < plan_.pp(); ++stage) {
      const StageBlocks blocks = blocks_of(stage);
      const StepCost cost = micro_batch_on(stage, blocks);
      all_stages += cost.seconds();
      if (cost.seconds() > slowest.seconds()) slowest = cost;
      most_weights = std::max(most_weights, blocks.trained_weights);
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
    const double kernels = slowest.parts[StepCost::kCompute] + slowest.parts[StepCost::kAttention];
    if (trains_) add_update(most_weights, 2 * kernels / 3, cost);
    return cost;
  }

 private:
  bool defers_weight_gradients() const { return splits_backward(plan_.schedule()) && !model_.has_adapters(); }

  const Link& link_along(Axis axis) const {
    const bool is_local =
        mesh_.size() <= rates_.ranks_per_node || rates_.ranks_per_node % mesh_.reach(axis) == 0;
    return is_local ? rates_.link : rates_.network;
  }

  double all_reduce(Axis axis, double bytes) const {
    const double members = mesh_.size(axis);
    const Link& link = link_along(axis);
    return 2 * (std::log2(members) * link.latency_seconds +
                bytes * (members - 1) / members / link.bytes_per_second);
  }

  // Of a tied embedding, on one rank.
  double tied_weights() const {
    return plan_.architecture().tied_embeddings()
               ? model_.cost_of(model_.layer_around(0), 1).weights / plan_.tp()
               : 0;
  }

  StageBlocks blocks_of(int stage) const {
    StageBlocks sum;
    for (const ModelChunk& each : chunks_of(plan_, stage)) {
      const Range all = each.blocks(model_);
      const Range body = model_.blocks_of_layers(each.layers);
      sum.layers += model_.cost_of(body, plan_.sequence_length());
      for (const Range end : {Range{all.begin, body.begin}, Range{body.end, all.end}})
        sum.ends += model_.cost_of(end, plan_.sequence_length());
      sum.layer_count += each.layers.size();
    }
    const double weights =
        (sum.layers.weights + sum.ends.weights) / plan_.tp() - (plan_.pp() == 1 ? tied_weights() : 0);
    sum.frozen_weights = model_.has_adapters() ? weights : 0;
    sum.trained_weights = model_.has_adapters() ? sum.layers.adapter_weights / plan_.tp() : weights;
    return sum;
  }

  // Of a micro-batch, given the multiply-adds for one token before TP divides them.
  double matmul_seconds(double multiply_adds) const {
    return 2 * tokens_ * multiply_adds / plan_.tp() / rates_.flops;
  }

  StepCost micro_batch_on(int stage, const StageBlocks& blocks) const {
    const BlockCost& layers = blocks.layers;
    const double elementwise = tokens_ * (layers.replicated_traffic + layers.sharded_traffic / plan_.tp()) *
                               element_bytes_ / rates_.cache;
    // A CPU's attention runs at the rate of its matmuls.
    const PassSeconds attention =
        is_on_gpus(plan_) ? gpu_attention_seconds(plan_, rates_, layers) : PassSeconds();
    const double forward = matmul_seconds(is_on_gpus(plan_) ? layers.matmul_work : layers.multiply_adds()) +
                           matmul_seconds(kAdapterSlowness * layers.adapter_weights) + elementwise +
                           layers.blocks * rates_.block_seconds;
    const double ends_forward =
        matmul_seconds(blocks.ends.matmul_work + kLookupWork * blocks.ends.embedding_lookups);
    const double weight_traffic =
        (blocks.trained_weights * (trains_ ? 2 * element_bytes_ + 8 : element_bytes_) +
         blocks.frozen_weights * (trains_ ? 2 : 1) * size_of(frozen_dtype(plan_))) /
        rates_.memory;
    const double one_all_reduce = all_reduce(Axis::kTp, hidden_bytes_);

    StepCost cost;
    // A backward pass is twice the work of a forward pass.
    cost.parts[StepCost::kCompute] = (trains_ ? 3 : 1) * (forward + ends_forward) + weight_traffic;
    if (trains_ && model_.has_adapters())  // frozen weights need no matmul for their gradient
      cost.parts[StepCost::kCompute] -= matmul_seconds(layers.matmul_work + blocks.ends.matmul_work);
    if (defers_weight_gradients()) cost.parts[StepCost::kCompute] += elementwise / 2;  // it copies each dy
    cost.parts[StepCost::kAttention] = tokens_ * (attention.forward + (trains_ ? attention.backward : 0));
    for (const BlockCost* part : {&layers, &blocks.ends})
      cost.parts[StepCost::kTpAllReduces] +=
          one_all_reduce * (part->forward_all_reduces + (trains_ ? part->backward_all_reduces : 0));

    const Checkpointing checkpointing = checkpointing_of(plan_);
    double& recompute = cost.parts[StepCost::kRecompute];
    if (checkpointing == Checkpointing::kSelective) recompute = elementwise / 3;
    if (checkpointing >= Checkpointing::kFull) {
      recompute = forward - matmul_seconds(layers.spared_matmul_work) + tokens_ * attention.forward +
                  one_all_reduce * (layers.forward_all_reduces - layers.spared_all_reduces);
    }
    if (checkpointing == Checkpointing::kOffload)
      recompute += 2 * blocks.layer_count * hidden_bytes_ / (is_on_gpus(plan_) ? rates_.host : rates_.disk);

    const Link& link = link_along(Axis::kPp);
    const int ends = (stage == 0 ? 1 : 0) + (stage == plan_.pp() - 1 ? 1 : 0);
    cost.parts[StepCost::kTransfers] = (trains_ ? 2 : 1) * (2 * virtual_stages(plan_) - ends) *
                                       (link.latency_seconds + hidden_bytes_ / link.bytes_per_second / 2);
    return cost;
  }

  void add_update(double weights, double last_backward, StepCost& cost) const {
    const bool gathers = plan_.communication().sync() == v1::SYNC_ALL_GATHER;
    const double bytes = 4 * weights * wire_share(plan_) * (gathers ? plan_.dp() / 2.0 : 1);
    // Half of ZeRO-1's traffic is the all-gather of the new weights, which is not compressed.
    const double sum =
        all_reduce(Axis::kDp, shards_optimizer(plan_) ? (bytes + element_bytes_ * weights) / 2 : bytes);
    // On a CPU, communication takes the same cores as the compute that it would overlap with.
    const double hidden =
        is_on_gpus(plan_) && plan_.communication().overlap() ? std::min(0.8 * sum, last_backward) : 0;
    cost.parts[StepCost::kGradientReduction] = sum - hidden;
    if (has_tied_group(plan_))
      cost.parts[StepCost::kTransfers] += 4 * tied_weights() / link_along(Axis::kPp).bytes_per_second;
    const double updated = weights / (shards_optimizer(plan_) ? plan_.dp() : 1);
    cost.parts[StepCost::kUpdate] = 36 * updated / rates_.memory;
    if (plan_.offload() != v1::OFFLOAD_NONE)
      cost.parts[StepCost::kUpdate] +=
          20 * updated / (plan_.offload() == v1::OFFLOAD_CPU ? rates_.host : rates_.disk);
  }

  const v1::Plan& plan_;
  const ModelSpec& model_;
  Mesh mesh_;
  Rates rates_;
  bool trains_;
  double element_bytes_;
  // Of an average micro-batch.
  double samples_;
  double tokens_;
  double hidden_bytes_;
};

}  // namespace

StepCost predict_step(const v1::Job& job, const v1::Plan& plan, const ModelSpec& model) {
  return CostModel(job, plan, model).step();
}

StepCost predict_step(const v1::Job& job, const v1::Plan& plan) {
  return predict_step(job, plan, ModelSpec(plan.architecture()));
}

}  // namespace tlcoord
