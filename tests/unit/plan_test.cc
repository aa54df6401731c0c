#include <rapidcheck.h>

#include <map>

#include "common/base/json.h"
#include "common/plan/ownership.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/gpu_models.h"
#include "coordinator/core/placement.h"
#include "proto/job/communication.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

v1::Plan plan_with(const std::vector<std::string>& overrides) { return plan_job(small_job(overrides)); }

}  // namespace

TEST_CASE("a refusal gives the numbers and layouts that would work") {
  CHECK_THROWS_WITH(plan_with({"parallel={dp: 2, tp: 2}", "resources.world_size=6"}),
                    has("dp 2 × tp 2 × pp 1 is 4 ranks, but resources.world_size is 6") &&
                        has("would work: dp 3 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.tp=4", "resources.world_size=6"}),
                    has("does not divide resources.world_size, 6"));
  CHECK_THROWS_WITH(plan_with({"parallel={dp: 2, tp: 3}"}),
                    has("tp 3 does not divide the model's 4 attention heads") && has("dp 3 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.tp=4", "model.config.n_inner=18"}),
                    has("intermediate size of 18") && has("dp 2 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.pp=3", "model.config.n_layer=2"}),
                    has("the model has 2 layers") && has("dp 3 × tp 1 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.dp=11"}),
                    has("train.global_batch_size is 10") && has("dp 10 × tp 1 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"resources.max_memory_per_device=300KiB"}),
                    has("max_memory_per_device is 300.0 KiB") && has("(2 ranks)"));
  CHECK_THROWS_WITH(plan_with({"data.sequence_length=17"}),
                    has("only 16 positions") && has("lower it") && !has("RoPE"));
  CHECK(plan_with({"parallel.tp=2", "resources.world_size=6"}).dp() == 3);
}

TEST_CASE("an automatic micro-batch shrinks to fit the memory limit") {
  const v1::Plan roomy = plan_with({});
  const v1::Plan tight = plan_with(
      {"memory.strategy=basic", fmt::format("resources.max_memory_per_device={}", peak_memory(roomy) - 1)});
  CHECK(roomy.micro_batch_size() == 10);
  CHECK(tight.micro_batch_size() == 5);
  CHECK(peak_memory(tight) < peak_memory(roomy));
  CHECK(plan_with({"train.micro_batch_size=10",
                   fmt::format("resources.max_memory_per_device={}", peak_memory(roomy) - 1)})
            .strategy() == v1::MEMORY_STRATEGY_STANDARD);
}

TEST_CASE("1f1b holds fewer activations than gpipe") {
  const auto activations = [](const std::string& schedule) {
    return plan_with({"parallel.pp=2", "parallel.schedule=" + schedule}).stages(0).memory().activations();
  };
  CHECK(3 * activations("1f1b") < activations("gpipe"));
}

TEST_CASE("every element of every tensor has exactly one owner") {
  const v1::Job base = small_job(
      {GENERATE("model.config={vocab_size: 23, n_positions: 16, n_embd: 8, n_layer: 5, n_head: 4}",
                "model.config={model_type: qwen2, vocab_size: 23, hidden_size: 8, intermediate_size: 8, "
                "num_hidden_layers: 5, num_attention_heads: 4, num_key_value_heads: 2}"),
       "data.sequence_length=16"});
  CHECK(rc::check([&] {
    v1::Job job = base;
    job.mutable_parallel()->set_dp(*rc::gen::element(1, 2, 3));
    job.mutable_parallel()->set_tp(*rc::gen::element(1, 2, 4));
    job.mutable_parallel()->set_pp(*rc::gen::element(1, 2, 3, 4, 5));
    job.mutable_communication()->set_sync(*rc::gen::element(v1::SYNC_ALL_REDUCE, v1::SYNC_REDUCE_SCATTER));
    job.mutable_communication()->set_bucket_bytes(*rc::gen::element(1024, 1 << 20));
    job.mutable_parallel()->set_cp(*rc::gen::element(1, 2, 3));
    job.mutable_parallel()->set_zero(*rc::gen::element(0, 1, 2, 3));
    if (job.parallel().zero() < 2 && *rc::gen::arbitrary<bool>()) {
      job.mutable_communication()->mutable_compression()->set_type(v1::CODEC_BF16);
    } else {
      job.mutable_parallel()->set_zero_group(*rc::gen::element(0, 1));
    }
    if (job.parallel().pp() == 2)
      job.mutable_parallel()->set_schedule(*rc::gen::element(v1::SCHEDULE_1F1B, v1::SCHEDULE_INTERLEAVED));
    const v1::Plan plan = plan_job(job);
    const Mesh mesh = Mesh::of(plan);

    std::map<std::string, std::vector<int>> owners;
    for (const ParameterSpec& tensor : ModelSpec(plan.architecture()).parameters())
      owners[tensor.name].resize(tensor.rows * tensor.cols);
    for (int rank = 0; rank < mesh.size(); ++rank) {
      const Coordinate at = mesh.coordinate_of(rank);
      const ParameterLayout layout = lay_out_parameters(plan, at);
      RC_ASSERT(mesh.rank_at(at) == rank);
      RC_ASSERT(plan.zero() == 3 || 4 * layout.elements == plan.stages(at[Axis::kPp]).memory().parameters());
      int64_t used = 0;
      for (const ParameterShard& shard : layout.shards)
        RC_ASSERT(shard.offset >= std::exchange(used, shard.span().end));
      for (const OwnedBox& owned : ownership_of(plan, layout, at).weights) {
        const int64_t width = layout.shard(owned.name).spec.cols;
        for (int64_t row = owned.box.rows.begin; row < owned.box.rows.end; ++row) {
          for (int64_t col = owned.box.cols.begin; col < owned.box.cols.end; ++col)
            ++owners[owned.name][row * width + col];
        }
      }
    }
    for (const auto& entry : owners) RC_ASSERT(entry.second == std::vector<int>(entry.second.size(), 1));
  }));
}

TEST_CASE("layers go where there is least work, counting the head") {
  const auto counts = [](const std::vector<std::string>& overrides) {
    const v1::Plan plan = plan_with(overrides);
    return std::vector{layer_count(plan, 0), layer_count(plan, 1), layer_count(plan, 2)};
  };
  CHECK(counts({"parallel.pp=3", "model.config.n_layer=9", "model.config.vocab_size=20"}) ==
        std::vector<int64_t>{3, 3, 3});
  CHECK(counts({"parallel.pp=3", "model.config.n_layer=9", "model.config.vocab_size=620"}) ==
        std::vector<int64_t>{4, 4, 1});
  const Json ranks = Json::parse(to_json(plan_with(
      {"parallel={pp: 2, schedule: interleaved, virtual_stages: 3}", "model.config.n_layer=6"})))["ranks"];
  CHECK(ranks[1]["layers"].dump() == "[1,3,5]");
  CHECK_THROWS_WITH(plan_with({"parallel={pp: 3, schedule: round_robin}"}),
                    has("needs 6 layers, but the model has 5"));
}

TEST_CASE("layers are split evenly where only that fits") {
  std::vector<std::string> settings = {"task=generate", "generate={prompts: p.jsonl, max_batch_size: 2}",
                                       "model.config={n_layer: 12}", "parallel.pp=2"};
  CHECK(layer_count(plan_with(settings), 0) == 8);
  settings.push_back(
      fmt::format("resources.max_memory_per_device={}B", peak_memory(plan_with(settings)) - 1));
  CHECK(layer_count(plan_with(settings), 0) == 6);
}

TEST_CASE("state that is offloaded from a GPU must fit in the host's memory") {
  const v1::Job job = small_job({"resources.device=cuda", "memory.offload=cpu"});
  Capacity room{.node = "a", .cores = 1, .memory_bytes = offloaded_bytes(plan_job(job))};
  room.gpus.emplace_back().set_memory_bytes(int64_t{80} << 30);
  CHECK(plan_for_cluster(job, {room}).offload() == v1::OFFLOAD_CPU);
  --room.memory_bytes;
  CHECK_THROWS_WITH(plan_for_cluster(job, {room}), has("of host memory"));
}

TEST_CASE("a GPU keeps room for each of a rank's communicators") {
  const auto for_nccl = [](const std::string& layout) {
    const v1::Plan plan = plan_with({"resources.device=cuda", layout});
    return (device_memory_needed(plan) - peak_memory(plan)) >> 20;
  };
  CHECK(for_nccl("parallel={}") == 0);
  CHECK(for_nccl("parallel={dp: 2}") == 1024);
  CHECK(for_nccl("parallel={dp: 2, tp: 2, pp: 2}") == 2560);  // with the world's, and the tied embedding's
  CHECK(for_nccl("resources.world_size={min: 1, max: 2}") == 1024);

  const v1::Job job = small_job({"resources.device=cuda", "parallel.dp=2"});
  Capacity room{.node = "a", .cores = 2, .gpus = std::vector<v1::Gpu>(2)};
  for (v1::Gpu& gpu : room.gpus) gpu.set_memory_bytes(int64_t{2} << 30);
  CHECK_THROWS_WITH(plan_for_cluster(job, {room}), has("a rank needs 1.0"));
}

TEST_CASE("the planner knows today's GPUs by the driver's names") {
  for (const auto& [name, capability] : {std::pair("NVIDIA B200", 100),
                                         {"NVIDIA GeForce RTX 3090", 86},
                                         {"NVIDIA GeForce RTX 4090", 89},
                                         {"rtx5090", 120}})
    CHECK(plan_with({fmt::format("hardware.gpu={}", name)}).compute_capability() == capability);
}

TEST_CASE("a GPU's name never gets it more memory than it states") {
  for (const auto& [name, memory_gb] : {std::pair("A100-40G", 40),
                                        {"A100 40", 40},
                                        {"NVIDIA A100 80GB PCIe", 80},
                                        {"NVIDIA GH200 480GB", 96},
                                        {"4090", 24}})
    CHECK(find_gpu_model(name)->memory_gb == memory_gb);
  for (const char* name : {"A100 MIG 1g.10gb", "RTX 4090 Laptop GPU", "H100 40GB", "RTX A6000"})
    CHECK(find_gpu_model(name) == nullptr);
}

TEST_CASE("a bandwidth is in bytes or bits, as it is written") {
  const auto bytes = [](const std::string& text) {
    return small_job({"hardware.network_bandwidth=" + text}).hardware().network_bytes_per_second();
  };
  for (const char* text :
       {"50GB", "50 GB/s", "50gb", "50GBps", "400Gb", "400 Gb/s", "400Gbps", "400gbps", "400 Gbit/s"})
    CHECK(bytes(text) == 50'000'000'000);
  CHECK_THROWS_WITH(bytes("400"), has("with its unit"));
}

TEST_CASE("parallel.order numbers the ranks") {
  const Mesh mesh = Mesh::of(plan_with({"parallel={dp: 3, tp: 2, pp: 2, order: [tp, pp, dp]}"}));
  CHECK(mesh.group_of(7, Axis::kDp) == std::vector{6, 7, 8});
  CHECK(mesh.group_of(7, Axis::kPp) == std::vector{7, 10});
  CHECK(mesh.group_of(7, Axis::kTp) == std::vector{1, 7});
}

TEST_CASE("each strategy, sharding and offload take less memory") {
  int64_t before = INT64_MAX;
  for (const std::string strategy : {"basic", "standard", "aggressive", "extreme"}) {
    const int64_t bytes = peak_memory(plan_with({"memory.strategy=" + strategy}));
    CHECK(bytes < std::exchange(before, bytes));
  }
  CHECK(plan_with({"memory={strategy: standard, gradient_checkpointing: true}"}).strategy() ==
        v1::MEMORY_STRATEGY_AGGRESSIVE);
  const auto optimizer = [](const std::string& setting) -> double {
    return plan_with({"parallel.dp=4", setting}).stages(0).memory().optimizer();
  };
  CHECK_THAT(optimizer("communication.sync=reduce_scatter"),
             near(optimizer("memory.offload=none") / 4, 0.02));
  CHECK(optimizer("memory.offload=disk") < optimizer("memory.offload=none") / 10);
}

TEST_CASE("an elastic job has room for its codec at every size") {
  const v1::Job job =
      small_job({"resources.world_size={min: 1, max: 5}", "communication.compression.type=quantize"});
  const v1::Plan plan = plan_job(job);
  for (int size = 1; size <= 5; ++size) {
    const v1::Plan resized = resize(job, plan, size);
    CHECK(peak_memory(resized) == plan.elastic_bytes());
    CHECK(has_residuals(resized) == (size > 1));
  }
}

TEST_CASE("the planner follows the hardware and the memory") {
  const auto chosen = [](std::vector<std::string> overrides) {
    overrides.insert(overrides.begin(),
                     {"parallel=auto", "resources.world_size=8", "hardware.gpu=H100",
                      "train.global_batch_size=64", "model.config={n_embd: 2048, n_layer: 16, n_head: 16}"});
    return plan_with(overrides);
  };
  const v1::Plan roomy = chosen({});
  CHECK((roomy.dp() == 8 && roomy.strategy() == v1::MEMORY_STRATEGY_BASIC));
  CHECK(roomy.candidates(0).verdict() == "chosen");
  CHECK_THAT(roomy.candidates(1).verdict(), has("slower"));
  CHECK(chosen({"hardware.link_bandwidth=2GB"}).pp() == 8);
  const v1::Plan tight = chosen({"resources.max_memory_per_device=6GiB"});
  CHECK((tight.zero() > 0 && peak_memory(tight) <= int64_t{6} << 30));
  CHECK(tight.candidates().rbegin()->verdict() == "does not fit");
  CHECK_THROWS_WITH(chosen({"resources.max_memory_per_device=1GiB", "memory.offload=none"}),
                    has("no layout of 8 ranks fits") && has("1.0 GiB"));
  CHECK(chosen({"train.global_batch_size=2"}).dp() <= 2);
  CHECK(chosen({"task=evaluate", "data.validation=v.txt"}).dp() == 8);
  const v1::Plan elastic =
      chosen({"resources.world_size={min: 4, max: 6}", "resources.max_memory_per_device=12GiB"});
  CHECK((Mesh::of(elastic).size() == 6 && elastic.dp() >= 3 && elastic.zero() > 0 &&
         !elastic.candidates().empty()));
  CHECK(chosen({"resources.world_size={min: 4, max: 32}", "train.global_batch_size=8"}).dp() == 8);
  // Some layouts would have too many micro-batches.
  CHECK(chosen({"train.micro_batch_size=1", "train.global_batch_size=20000"}).pp() < 8);
  CHECK(find_gpu_model("NVIDIA A100-SXM4-40GB")->memory_gb == 40);

  const v1::Plan large = plan_job(load_job_file(source_path("examples/plan-70b.yaml"), {}).job);
  CHECK((Mesh::of(large).size() == 512 && large.tp() <= 8 && peak_memory(large) < int64_t{80} << 30));
}

TEST_CASE("a setting that the plan has no use for gets one notice") {
  for (const std::string setting :
       {"parallel=auto", "parallel.schedule=zero_bubble", "parallel.virtual_stages=4",
        "communication.sync=all_gather", "communication.compression.type=bf16",
        "communication.compression.ratio=0.5", "communication.algorithm=tree",
        "communication.compression.error_feedback=false", "memory.offload=cpu",
        "train.dynamic_batching.every=7"}) {
    INFO(setting);
    const v1::Job job = small_job({setting});
    CHECK(plan_notices(job, plan_job(job)).size() == 1);
  }
  const v1::Job job = small_job({"parallel={pp: 2, schedule: zero_bubble}", "memory.strategy=extreme"});
  CHECK_THAT(plan_notices(job, plan_job(job)).at(0), has("so the schedule is 1f1b"));
  const v1::Job sharded =
      small_job({"parallel.dp=2", "communication={sync: reduce_scatter, algorithm: ring}"});
  CHECK_THAT(plan_notices(sharded, plan_job(sharded)).at(0), has("only to all-reduces"));
  const v1::Job chosen =
      small_job({"parallel=auto", "resources.world_size=1", "communication.sync=all_gather"});
  CHECK_THAT(plan_notices(chosen, plan_job(chosen)).at(0), has("one replica, which 'parallel: auto' chose"));
  CHECK(plan_notices(small_job(), plan_with({})).empty());
}

}  // namespace tlcoord::test
