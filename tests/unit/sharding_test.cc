// Planning with ZeRO, sequence parallelism and context parallelism.

#include "common/base/text.h"
#include "common/plan/memory.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/plan/shard_moves.h"
#include "common/plan/sizing.h"
#include "common/plan/zero.h"
#include "common/spec/job_check.h"
#include "proto/job/memory.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

using Words = std::vector<std::string>;

v1::Plan plan_with(const Words& overrides) { return plan_job(small_job(overrides)); }

std::string llama(int hidden_size, int intermediate_size, int layers, int heads) {
  return fmt::format(
      "model.config={{model_type: llama, vocab_size: 128256, hidden_size: {}, intermediate_size: {}, "
      "num_hidden_layers: {}, "
      "num_attention_heads: {}, num_key_value_heads: 8, max_position_embeddings: 1048576}}",
      hidden_size, intermediate_size, layers, heads);
}

const std::string kLlama8B = llama(4096, 14336, 32, 32);
const std::string kLlama70B = llama(8192, 28672, 80, 64);
const std::string kLlama405B = llama(16384, 53248, 126, 128);

v1::Job on_h100s(const std::string& model, int gpus, int length, Words more = {}) {
  more.insert(more.begin(),
              {model, "train={steps: 1000}", "hardware.gpu=H100",
               fmt::format("resources.world_size={}", gpus), fmt::format("data.sequence_length={}", length)});
  return small_job(more);
}

struct ShardedStage {
  explicit ShardedStage(const v1::Plan& plan)
      : buffers(lay_out_shard_buffers(plan, lay_out_parameters(plan, {}))),
        program(with_shard_moves(programs_of(plan)[0], plan, ModelSpec(plan.architecture()), 0, buffers,
                                 Mode::kTraining)) {}

  ShardBuffers buffers;
  Program program;
};

bool is_move(const Instruction& instruction, ShardMove::Kind kind) {
  const auto* move = std::get_if<ShardMove>(&instruction);
  return move != nullptr && move->kind == kind;
}

}  // namespace

TEST_CASE("large models and long sequences plan on H100s without offload") {
  for (const auto& [model, gpus, length] : {std::tuple(kLlama8B, 8, 512 << 10),
                                            {kLlama70B, 16, 4 << 10},
                                            {kLlama70B, 32, 128 << 10},
                                            {kLlama405B, 128, 8 << 10}}) {
    CAPTURE(model, gpus, length);
    v1::Job job = on_h100s(model, gpus, length, {"parallel=auto"});
    const v1::Plan plan = plan_job(job);
    CHECK(plan.offload() == v1::OFFLOAD_NONE);
    CHECK(plan.strategy() != v1::MEMORY_STRATEGY_EXTREME);
    CHECK(device_memory_needed(plan) < int64_t{80'000} << 20);
    keep_layout(plan, job);
    keep_sizes(plan, job);
    CHECK(peak_memory(plan_job(job)) == peak_memory(plan));
  }
}

TEST_CASE(
    "a job that states only its world size gets the lowest ZeRO stage that fits, or else another layout") {
  CHECK(zero_stage(plan_job(on_h100s(kLlama8B, 8, 4096))) == 1);
  CHECK(zero_stage(plan_job(on_h100s(kLlama8B, 4, 4096))) == 1);
  CHECK(zero_stage(plan_job(on_h100s(kLlama70B, 32, 4096))) == 3);
  CHECK(zero_stage(plan_with({"parallel.dp=4"})) == 0);

  const v1::Job large = on_h100s(kLlama405B, 128, 8192);
  const v1::Plan plan = plan_job(large);
  CHECK(plan.dp() < 128);
  CHECK_THAT(plan_notices(large, plan).at(0), has("so the planner chose dp"));
  const v1::Job small = small_job({"resources.world_size=15"});
  CHECK_THAT(join(plan_notices(small, plan_job(small)), "\n"),
             has("a larger train.global_batch_size") && !has("\n"));
  CHECK(plan_job(on_h100s(kLlama70B, 128, 8192, {"train.global_batch_size=1024"})).strategy() ==
        v1::MEMORY_STRATEGY_AGGRESSIVE);
  CHECK_THROWS_WITH(plan_job(on_h100s(kLlama405B, 128, 8192, {"parallel.tp=1"})),
                    has("needs a sequence for each replica"));
}

TEST_CASE("the planner offloads when nothing else fits, unless the job forbids it") {
  v1::Job job = on_h100s(kLlama8B, 1, 4096, {"parallel=auto"});
  const v1::Plan plan = plan_job(job);
  CHECK(plan.offload() == v1::OFFLOAD_CPU);
  CHECK(plan.forecast().required_host_bytes() >= 12 * int64_t{8'030'000'000});
  keep_layout(plan, job);
  CHECK(job.memory().offload() == v1::OFFLOAD_CPU);
  CHECK_THROWS_WITH(
      plan_job(on_h100s(kLlama8B, 1, 4096, {"parallel=auto", "memory.offload=none"})),
      has("no layout of 1 rank fits") && has("'memory.offload: cpu'") && has("'resources.world_size: "));
}

TEST_CASE("a refusal advises only what works and is not set") {
  CHECK_THROWS_WITH(plan_job(on_h100s(kLlama8B, 8, 4096, {"parallel.zero=0"})),
                    has("'parallel.zero: auto'") && has("'parallel: auto'") && !has("micro_batch_size") &&
                        !has("memory.strategy"));
  CHECK_THROWS_WITH(plan_job(on_h100s(kLlama8B, 8, 4096,
                                      {"train.global_batch_size=512", "train.micro_batch_size=8",
                                       "memory.strategy=basic", "parallel.dp=8"})),
                    has("'train.micro_batch_size: auto'") && has("'memory.strategy: auto'") &&
                        !has("parallel.zero") && !has("memory.offload"));
  CHECK_THROWS_WITH(plan_job(on_h100s(kLlama405B, 2, 4096, {"parallel=auto"})),
                    has("'resources.world_size: ") && !has("memory.offload"));
  CHECK_THROWS_WITH(plan_with({"parallel=auto", "resources={world_size: 2, max_memory_per_device: 1KiB}"}),
                    has("needs more or larger devices") && !has("would fit"));
  CHECK_THROWS_WITH(
      plan_job(on_h100s(kLlama70B, 64, 4096, {"parallel=auto", "resources.world_size={min: 4, max: 64}"})),
      has("'resources.world_size: {min: 8, max: 64}'"));
  CHECK_THROWS_WITH(
      plan_with({"parallel={dp: 2, zero: 3}", "train.global_batch_size=40000", "train.micro_batch_size=1"}),
      has("from ZeRO-2 on") && has("'train.micro_batch_size: auto'"));
}

TEST_CASE("ZeRO-3 divides the model's state, and cp the activations") {
  const auto memory = [](const std::string& layout) {
    return plan_with({kLlama70B, "data.sequence_length=4096", "train.micro_batch_size=1", layout})
        .stages(0)
        .memory();
  };
  const auto state = [&](const std::string& layout) {
    return 1.0 * (memory(layout).total() - memory(layout).activations());
  };
  const double whole = state("parallel={dp: 4, zero: 0}");
  CHECK_THAT(state("parallel={dp: 4, zero: 1}") / whole, near(0.625, 0.01));
  CHECK_THAT(state("parallel={dp: 4, zero: 2}") / whole, near(0.44, 0.02));
  CHECK_THAT(state("parallel={dp: 4, zero: 3}") / whole, near(0.26, 0.02));
  CHECK(state("parallel={dp: 8, zero: 3, zero_group: 4}") == state("parallel={dp: 4, zero: 3}"));
  CHECK(state("parallel={dp: 2, cp: 2, zero: 3}") == state("parallel={dp: 4, zero: 3}"));
  CHECK(memory("parallel.cp=4").activations() < 0.3 * memory("parallel.cp=1").activations());
  CHECK(memory("parallel={tp: 8, sequence_parallel: true}").activations() <
        0.5 * memory("parallel={tp: 8, sequence_parallel: false}").activations());
}

// If it were more, the search would skip options that fit.
TEST_CASE("the quick estimate of memory is never above the exact figure") {
  const std::string model =
      GENERATE(llama(1024, 4096, 9, 16), std::string("model.config={n_layer: 9, n_head: 16}"));
  const v1::Job job =
      small_job({model, "data.sequence_length=512", "resources.device=cuda",
                 GENERATE("lora=false", "lora=true"), GENERATE("memory.offload=none", "memory.offload=cpu"),
                 GENERATE("parallel={dp: 2, tp: 16}", "parallel={dp: 2, cp: 3, pp: 3}",
                          "parallel={dp: 4, tp: 2, pp: 2, schedule: interleaved}")});
  const v1::Plan outline = plan_job(job);
  const ModelSpec spec(outline.architecture());
  Sizer sizer(job, spec, outline);
  for (const Sharding& sharding : shardings_of(job, outline)) {
    for (const Sizing& sizing : sizer.sizings(sharding, 1)) {
      const int64_t exact = peak_memory(sizer.complete(sizing));
      REQUIRE(sizer.least_bytes(sizing) <= exact);
      REQUIRE(sizer.least_bytes(sizing) > 0.7 * exact);
    }
  }
}

TEST_CASE("a block's weights are gathered while the block before it runs") {
  const ShardedStage stage(plan_with({"parallel={dp: 2, zero: 3}", "train.micro_batch_size=2",
                                      GENERATE("memory.strategy=basic", "memory.strategy=aggressive")}));
  int exposed = 0;
  int gathers = 0;
  bool is_unhidden = false;
  for (const Instruction& instruction : stage.program.instructions) {
    if (is_move(instruction, ShardMove::kGather)) {
      ++gathers;
      is_unhidden = true;
    }
    if (std::holds_alternative<Compute>(instruction)) is_unhidden = false;
    if (is_move(instruction, ShardMove::kAwait) && is_unhidden) ++exposed;
  }
  CHECK(exposed == 1);           // the step's first
  CHECK(gathers <= 3 * 2 * 12);  // each block twice for each micro-batch, even where it is recomputed
}

TEST_CASE("the proof fails without any one of a program's shard moves") {
  const ShardedStage stage(plan_with({"parallel={dp: 2, zero: 3}"}));
  verify_shard_moves(stage.program, stage.buffers);
  for (size_t index = 0; index < stage.program.instructions.size(); ++index) {
    const auto* move = std::get_if<ShardMove>(&stage.program.instructions[index]);
    if (move == nullptr) continue;
    Program broken = stage.program;
    broken.instructions.erase(broken.instructions.begin() + static_cast<int64_t>(index));
    CAPTURE(index, move->kind);
    CHECK_THROWS_WITH(verify_shard_moves(broken, stage.buffers), has(" of block "));
    if (move->is_collective())
      CHECK_THROWS_WITH(verify({stage.program, broken}, 2), has("disagree") || has("deadlocks"));
  }
}

TEST_CASE("the plan forecasts the run") {
  const Json plan = Json::parse(
      to_json(plan_job(on_h100s(kLlama8B, 16, 4096, {"train.global_batch_size=64", "parallel.zero=3"}))));
  const double state = 12.0 * plan["parameter_count"].get<double>();
  CHECK((plan["zero"] == 3 && plan["cp"] == 1 && plan["zero_group"] == 16));
  CHECK_THAT(plan["tokens_per_second"].get<double>() * plan["step_seconds"].get<double>(),
             near(64 * 4096, 1e-9));
  CHECK((plan["mfu"] > 0.3 && plan["mfu"] < 0.65));
  CHECK(plan["checkpoint_size"] == state);
  CHECK(plan["host_memory_per_node"]["required"] == 0);
  // A node has half of the state: once to save it, twice for snapshots, and twice for the other node's.
  CHECK_THAT(plan["host_memory_per_node"]["optional"].get<double>(), near(5 * state / 2, 0.01));
}

TEST_CASE("sharding that cannot work is refused by name, and sharding without effect gets a notice") {
  for (const auto& [settings, words] : std::vector<std::pair<Words, std::string>>{
           {{"parallel.zero=4"}, "parallel.zero"},
           {{"parallel={dp: 4, zero_group: 3}"}, "make it one of 1, 2, 4, or remove it"},
           {{"parallel={dp: 2, zero: 2}", "communication.compression.type=bf16"}, "use zero 0 or 1"},
           {{"parallel={dp: 2, zero: 1}", "communication.sync=all_gather"}, "remove one"},
           {{"parallel.cp=17"}, "needs a token for each rank"},
           {{"parallel.cp=2", "resources.world_size=3"}, "cp 2 is 2, which does not divide"},
           {{"parallel.cp=2", "task=generate", "generate.prompts=p.jsonl"},
            "generation has no context parallelism"},
           {{"parallel.order=[dp, cp, tp]"}, "must name dp, tp and pp"},
           {{llama(96, 96, 2, 24), "parallel.tp=12"}, "8 KV heads, and is no multiple"}}) {
    INFO(join(settings, " "));
    CHECK_THROWS_WITH(plan_with(settings), has(words));
  }
  for (const std::string layout : {"{zero: 3}", "{dp: 2, zero: 3, zero_group: 1}", "{dp: 4, zero_group: 2}",
                                   "{sequence_parallel: true}", "{cp: 8}"}) {
    INFO(layout);
    const v1::Job job = small_job({"parallel=" + layout});
    CHECK(plan_notices(job, plan_job(job)).size() == 1);
  }
}

TEST_CASE("cp lies just outside tp, unless parallel.order names it") {
  const auto cp_group = [](const std::string& order) {
    return Mesh::of(plan_with({"parallel={dp: 2, tp: 2, cp: 2}", "parallel.order=" + order}))
        .group_of(0, Axis::kCp);
  };
  CHECK(cp_group("[dp, pp, tp]") == std::vector{0, 2});
  CHECK(cp_group("[tp, pp, dp]") == std::vector{0, 4});
  CHECK(cp_group("[dp, pp, tp, cp]") == std::vector{0, 1});
}

TEST_CASE("an elastic job changes its size by whole ZeRO groups, and shards more when it is small") {
  CHECK(possible_sizes(small_job({"parallel={zero: 3, zero_group: 2, cp: 2}",
                                  "resources.world_size={min: 4, max: 12}"})) == std::vector{12, 8, 4});
  const v1::Job job = on_h100s(kLlama8B, 16, 4096, {"resources.world_size={min: 3, max: 16}"});
  const v1::Plan largest = plan_job(job);
  CHECK(zero_stage(largest) == 1);
  CHECK(zero_stage(resize(job, largest, 3)) > 1);
}

TEST_CASE("an elastic job claims at every size the host memory that its smallest needs") {
  const Words offload = {"parallel.zero=3", "memory.offload=cpu"};
  const int64_t at_two = offloaded_bytes(plan_job(on_h100s(kLlama8B, 2, 4096, offload)));
  v1::Job job = on_h100s(kLlama8B, 8, 4096, offload);
  job.mutable_resources()->set_min_world_size(2);
  const v1::Plan largest = plan_job(job);
  CHECK(largest.forecast().required_host_bytes() == 8 * at_two);
  for (const int size : {2, 5, 8}) CHECK(offloaded_bytes(resize(job, largest, size)) == at_two);
}

}  // namespace tlcoord::test
