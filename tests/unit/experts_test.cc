// Reading and planning a mixture of experts, and the turns in which its ranks work.

#include <random>

#include "common/base/text.h"
#include "common/plan/forecast.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "common/plan/zero.h"
#include "common/spec/job_check.h"
#include "common/weights/hugging_face.h"
#include "proto/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "worker/engine/model/expert_turns.h"

namespace tlcoord::test {
namespace {

using Words = std::vector<std::string>;

const std::string kQwen3_30B =
    "model.config={model_type: qwen3_moe, vocab_size: 151936, hidden_size: 2048, num_hidden_layers: 48, "
    "head_dim: 128, "
    "num_attention_heads: 32, num_key_value_heads: 4, num_experts: 128, num_experts_per_tok: 8, "
    "moe_intermediate_size: 768, norm_topk_prob: true}";
const std::string kTiny =
    "model.config={model_type: mixtral, vocab_size: 257, hidden_size: 16, intermediate_size: 12, "
    "num_hidden_layers: 2, "
    "num_attention_heads: 8, num_key_value_heads: 8, num_local_experts: 6, max_position_embeddings: 16}";

Json plan_json(const Words& overrides) { return Json::parse(to_json(plan_job(small_job(overrides)))); }

// A value that tells a stored tensor's place in its file, and an element's in the tensor.
float mark(size_t tensor, int64_t element) { return static_cast<float>(10000 * tensor + element); }

}  // namespace

TEST_CASE("Qwen3-30B-A3B plans on 8 H100s at 4k tokens without offload, and the planner chooses ep") {
  const Words job = {kQwen3_30B, "train={steps: 1000}", "hardware.gpu=H100", "resources.world_size=8",
                     "data.sequence_length=4096"};
  for (const char* parallel : {"parallel=auto", "parallel=null"}) {
    Words settings = job;
    settings.emplace_back(parallel);
    const Json plan = plan_json(settings);
    INFO(plan["candidates"].dump(1));
    CHECK((plan["ep"] > 1 && plan["offload"] == "none" && plan["memory_strategy"] != "extreme"));
    CHECK(plan["parameter_count"] == 30'532'122'624);
    CHECK(plan["active_parameter_count"] == 3'353'032'704);
  }
}

TEST_CASE("a bare world size gets ep once dp alone would recompute, and refusals suggest the stated ep") {
  const Words job = {kQwen3_30B, "train={steps: 1000}", "hardware.gpu=H100", "data.sequence_length=4096"};
  const auto with = [&](const Words& more) {
    Words all = job;
    all.insert(all.end(), more.begin(), more.end());
    return plan_json(all);
  };
  CHECK(with({"resources.world_size=8", "lora=true"})["ep"] == 8);
  CHECK(plan_json({kTiny, "resources.world_size=2"})["ep"] == 1);
  CHECK_THROWS_WITH(with({}), has("would work: dp 8 (ep 8)"));
  CHECK_THROWS_WITH(with({"parallel.ep=2"}), has("would work: dp 8 (ep 2)"));
}

TEST_CASE("model FLOPs count only the experts that a token uses") {
  const double attention = 4 * 16 * 16;
  const double experts = 6 * 16 + 2 * 3 * 16 * 12;
  CHECK(flops_per_token(plan_job(small_job({kTiny}))) ==
        6 * (2 * (attention + experts) + 257 * 16) + 12 * 2 * 16 * 16);
}

TEST_CASE("ep groups are neighbouring replicas, and an expert's ZeRO group holds that expert") {
  const v1::Plan plan =
      plan_job(small_job({kTiny, "parallel={dp: 8, ep: 2, tp: 2, zero: 1, zero_group: 4}"}));
  CHECK(Json::parse(to_json(plan))["groups"]["ep"][3].dump() == "[5,7]");
  CHECK(zero_group_of(plan, 7, WeightKind::kDense) == std::vector{1, 3, 5, 7});
  CHECK(zero_group_of(plan, 7, WeightKind::kExpert) == std::vector{3, 7});
  CHECK(same_shard_as(plan, 7, WeightKind::kExpert) == std::vector{7, 15});
  CHECK(plan_json({kTiny, "parallel.ep=3"})["dp"] == 3);
  CHECK(possible_sizes(small_job({kTiny, "parallel={ep: 3}", "resources.world_size={min: 2, max: 9}"})) ==
        std::vector{9, 6, 3});
}

TEST_CASE("settings of experts that cannot work are refused by name") {
  for (const auto& [settings, words] : std::vector<std::pair<Words, std::string>>{
           {{"parallel.ep=2"}, "the model has no experts"},
           {{"train.router_aux_loss=0.01"}, "this model has no router"},
           {{kTiny, "train.router_aux_loss=-1"}, "train.router_aux_loss"},
           {{kTiny, "parallel.ep=4"}, "6 experts; make it one of 1, 2, 3, 6"},
           {{kTiny, "parallel={dp: 3, ep: 2}"}, "does not divide dp 3"},
           {{kTiny, "parallel={ep: 2, tp: 2}", "resources.world_size={min: 4, max: 10}"},
            "takes 4 ranks, which does not divide resources.world_size.max, 10"},
           {{kTiny, "parallel.ep=auto"}, "'parallel: auto' chooses it"},
           {{kTiny, "parallel.tp=8"}, "an expert's intermediate size of 12"},
           {{kTiny, "lora={targets: [gate_proj]}"},
            "only these modules of this model: q_proj, k_proj, v_proj, o_proj"},
           {{kTiny, "model.config.num_experts_per_tok=7"}, "cannot use 7 experts"},
           {{kTiny, "model.config.num_experts=4"}, "contradicts num_local_experts"},
           {{kTiny, "model.config.num_local_experts=5000"}, "from 1 to 1024"},
           {{kQwen3_30B, "model.config.mlp_only_layers=[a]"}, "must list whole numbers"}}) {
    INFO(join(settings, " "));
    CHECK_THROWS_WITH(plan_json(settings), has(words));
  }
}

TEST_CASE("experts are also read in the stacked form of Transformers 5") {
  const v1::Architecture model =
      plan_job(small_job({kTiny, "model.config.num_hidden_layers=1"})).architecture();
  std::vector<SafetensorsEntry> entries = {{"model.layers.0.mlp.gate.weight", {6, 16}},
                                           {"model.layers.0.mlp.experts.gate_up_proj", {6, 24, 16}},
                                           {"model.layers.0.mlp.experts.down_proj", {6, 16, 12}}};
  for (const HuggingFaceTensor& tensor : hugging_face_tensors(model)) {
    if (!tensor.stacked) entries.push_back({tensor.name, tensor.shape()});
  }
  std::vector<float> values;
  for (size_t index = 0; index < entries.size(); ++index) {
    for (int64_t at = 0; at < entries[index].bytes() / kFloatBytes; ++at) values.push_back(mark(index, at));
  }
  const Scratch folder;
  folder.write("model.safetensors",
               safetensors_prefix(entries, {}).append(bytes_of(values.data(), values.size())));

  const PretrainedWeights weights(folder.path(), model);
  const auto at_row_1_col_2 = [&](const std::string& name) {
    float value = 0;
    weights.read({.name = "layers.0." + name + ".weight"}, {{1, 2}, {2, 3}}, &value);
    return value;
  };
  CHECK(at_row_1_col_2("router") == mark(0, 16 + 2));
  CHECK(at_row_1_col_2("experts.4.gate") == mark(1, (4 * 24 + 1) * 16 + 2));
  CHECK(at_row_1_col_2("experts.4.up") == mark(1, (4 * 24 + 12 + 1) * 16 + 2));
  CHECK(at_row_1_col_2("experts.5.down") == mark(2, (5 * 16 + 1) * 12 + 2));
}

TEST_CASE("turns carry every routed row once, within their capacity, however uneven the routing") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const int members = 1 + seed % 4;
    const int experts = members * (1 + seed % 3);
    const int64_t capacity = 1 + random() % 40;
    std::vector<int32_t> counts(size_t{1} * members * experts);
    for (int32_t& count : counts) count = random() % 3 == 0 ? static_cast<int32_t>(random() % 100) : 0;

    std::vector<std::vector<ExpertTurn>> by_rank;
    for (int rank = 0; rank < members; ++rank) by_rank.push_back(plan_turns(counts, members, rank, capacity));
    const auto sizes_with = [](const std::vector<ExpertTurn::Run>& runs, int member) {
      std::vector<int64_t> sizes;
      for (const ExpertTurn::Run& run : runs) {
        if (run.member == member) sizes.push_back(run.rows.size());
      }
      return sizes;
    };
    std::vector<int32_t> left = counts;
    for (int host = 0; host < members; ++host) {
      REQUIRE(by_rank[host].size() == by_rank[0].size());
      for (size_t index = 0; index < by_rank[host].size(); ++index) {
        const ExpertTurn& turn = by_rank[host][index];
        REQUIRE(turn.hosted_rows() <= capacity);
        for (int sender = 0; sender < members; ++sender)
          REQUIRE(sizes_with(turn.hosted, sender) == sizes_with(by_rank[sender][index].own, host));
        for (const auto& [expert, rows] : turn.groups) {
          for (const ExpertTurn::Run& run : turn.hosted)
            left[run.member * experts + host * experts / members + expert] -=
                intersect(rows, run.rows).size();
        }
      }
    }
    REQUIRE(left == std::vector<int32_t>(counts.size()));
  }
}

}  // namespace tlcoord::test
