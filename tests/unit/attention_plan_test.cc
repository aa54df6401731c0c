// How attention is tiled, and what a plan for GPUs says of it.

#include <random>

#include "common/base/json.h"
#include "common/plan/attention.h"
#include "common/plan/cost_model.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

v1::Job llama_8b(int length, std::vector<std::string> overrides = {}) {
  overrides.insert(
      overrides.begin(),
      {"hardware.gpu=H100", "parallel.tp=8", fmt::format("data.sequence_length={}", length),
       "model.config={model_type: llama, vocab_size: 128256, hidden_size: 4096, intermediate_size: 14336, "
       "num_hidden_layers: 32, num_attention_heads: 32, num_key_value_heads: 8, "
       "max_position_embeddings: 131072}"});
  return small_job(overrides);
}

std::string attention_of(const v1::Job& job) { return Json::parse(to_json(plan_job(job)))["attention"]; }

double attention_seconds(const v1::Job& job) {
  return predict_step(job, plan_job(job)).parts[StepCost::kAttention];
}

}  // namespace

TEST_CASE("tiles cover each key that a query sees exactly once, within the memory that a plan grants") {
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
  for (int draw = 0; draw < 300; ++draw) {
    const int64_t group = up_to(8);
    const AttentionProblem problem{up_to(40),
                                   1 + up_to(draw % 2 == 0 ? 2000 : 140'000),
                                   group * up_to(8),
                                   group,
                                   8 * up_to(16),
                                   draw % 3 == 0 ? up_to(9000) : 0,
                                   true,
                                   draw % 5 != 0};
    CAPTURE(draw);
    const AttentionTiling tiling = plan_backward(problem);
    REQUIRE(tiling.bytes() <= (1 << 30) + 8 * problem.length * problem.head_dim);
    REQUIRE((problem.heads % tiling.heads == 0 && tiling.heads % group == 0));
    AttentionProblem shorter = problem;
    shorter.length = 1 + up_to(problem.length - 1);
    REQUIRE(tile_backward(shorter, tiling.bytes()).bytes() <= tiling.bytes());

    int64_t covered = 0;
    for (const Range queries : query_blocks(problem.length, tiling.block)) {
      REQUIRE((queries.begin == std::exchange(covered, queries.end) && queries.size() > 1));
      for (const int64_t query : {queries.begin, queries.end - 1}) {
        int64_t next_key = problem.window > 0 ? std::max<int64_t>(0, query - problem.window + 1) : 0;
        for (const AttentionTile& tile : tiles_of(queries, tiling.block, problem.window)) {
          Range seen = tile.keys;
          if (tile.is_causal) seen.end -= queries.end - 1 - query;
          if (tile.window > 0) seen.begin = std::max(seen.begin, seen.end - tile.window);
          if (seen.begin != std::exchange(next_key, seen.end) || seen.empty()) FAIL("query " << query);
        }
        REQUIRE(next_key == query + 1);
      }
    }
    REQUIRE(covered == problem.length);
  }
}

TEST_CASE("a plan's attention is fused wherever cuDNN takes the head dimension") {
  CHECK(attention_of(llama_8b(32768)) == "fused");
  CHECK(attention_of(llama_8b(131072)) == "fused");
  CHECK(attention_of(llama_8b(8192, {"model.config.head_dim=256"})) == "fused");
  CHECK(attention_of(llama_8b(8192, {"model.config.head_dim=256", "hardware.gpu=A100"})) == "chunked");
  CHECK(attention_of(llama_8b(8192, {"model.config.head_dim=100"})) == "chunked");
  CHECK(attention_of(llama_8b(8192, {"precision=fp32"})) == "chunked");
  CHECK(attention_of(small_job({})) == "fused");
  CHECK(padded_lengths(1000) == std::vector<int64_t>{64, 128, 192, 256, 384, 512, 768, 1000});
}

TEST_CASE("the planner prices attention by its kernel and its window") {
  const double fused = attention_seconds(llama_8b(32768));
  CHECK(attention_seconds(llama_8b(32768, {"model.config.head_dim=124"})) > 3 * fused);
  CHECK(attention_seconds(llama_8b(32768, {"train.deterministic=false"})) < 0.8 * fused);
  CHECK(attention_seconds(llama_8b(32768, {"model.config.model_type=mistral"})) < 0.25 * fused);
  const v1::Job on_cpu = small_job({"train.deterministic=false"});
  CHECK_THAT(plan_notices(on_cpu, plan_job(on_cpu)).at(0), has("train.deterministic: false does not apply"));
}

}  // namespace tlcoord::test
