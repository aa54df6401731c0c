#include "common/plan/forecast.h"
#include "common/plan/planner.h"
#include "common/spec/job_text.h"
#include "coordinator/core/utilisation.h"
#include "coordinator/web/history.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

enum Column { kStep, kLoss, kTokens, kSteps, kLeast, kMost, kSamples };

}  // namespace

TEST_CASE("a history of 100,000 samples stays small, and keeps its ends, its mean and a spike") {
  History history;
  for (int step = 1; step <= 100'000; ++step) history.add({step, step == 54'321 ? 99.0 : 1.0, 10.0 * step});
  const OrderedJson points = history.to_json()["curve"]["points"];
  CHECK(points.size() <= History::kMaxPoints);
  CHECK(points.size() >= History::kMaxPoints / 2);
  CHECK(points.front()[kStep] <= 200);
  CHECK(points.back()[kStep] == 100'000);
  double tokens = 0;
  std::vector<int64_t> spikes;
  for (const OrderedJson& point : points) {
    tokens += point[kTokens].get<double>() * point[kSamples].get<double>();
    if (point[kMost] == 99) spikes.push_back(point[kStep]);
  }
  CHECK_THAT(tokens / 100'000, near(500'005, 1e-9));
  REQUIRE(spikes.size() == 1);
  CHECK((spikes[0] >= 54'321 && spikes[0] < 54'521));
}

TEST_CASE("steps that are done again replace their points, and every restart is marked once") {
  History history;
  for (const int step : {2, 4, 6, 8}) history.add({step, 1});
  history.add_restarts(2, 8);
  history.add({5, 2});
  history.add_restarts(2, 5);
  const OrderedJson json = history.to_json();
  std::string curve;
  for (const OrderedJson& point : json["curve"]["points"])
    curve += point[kStep].dump() + ":" + point[kLoss].dump() + " ";
  CHECK(curve == "2:1.0 4:1.0 5:2.0 ");
  CHECK(json["restarts"].dump() == "[[1,8],[2,8]]");
  CHECK(History(json.dump(), "saved").to_json().dump() == json.dump());

  history.add_restarts(1'000'000, 9);
  CHECK(history.to_json()["restarts"].size() == 200);
  CHECK_THROWS_WITH(History(R"({"version": 4})", "saved"), has("saved has format version 4"));
  CHECK_THROWS_WITH(History(R"({"version": 1, "curve": 5})", "saved"), has("saved is damaged"));
}

TEST_CASE("a job's settings have the keys of its task, and nothing of env") {
  const auto text_of = [](const v1::Job& job) {
    std::string text;
    for (const auto& [key, value] : job_settings(job)) text += fmt::format("\n{}={}", key, value);
    return text + "\n";
  };
  const std::string secret = "env.HF_TOKEN=hf_secret";
  CHECK_THAT(text_of(small_job({secret})), has("\ntrain.steps=10\n") && has("\nmodel.config.n_layer=5\n") &&
                                               !has("generate") && !has("workdir") && !has("hf_secret"));
  CHECK_THAT(text_of(small_job({secret, "task=generate", "generate={prompts: p.txt, max_new_tokens: 7}"})),
             has("\ngenerate.max_new_tokens=7\n") && !has("optimizer") && !has("hf_secret"));
  CHECK_THAT(text_of(command_job({secret})),
             has("\ncommand=[\"program\"]\n") && !has("model") && !has("train.") && !has("hf_secret"));
}

TEST_CASE("model FLOPs follow the usual count, and a GPU's peak its whole name") {
  // GPT-2 124M has 123,532,032 weights in its products.
  const v1::Plan plan = plan_job(small_job(
      {"model.config={vocab_size: 50257, n_positions: 1024, n_embd: 768, n_layer: 12, n_head: 12}"}));
  CHECK(flops_per_token(plan) == 6 * 123'532'032.0 + 12 * 12 * 768 * 1024);
  CHECK(peak_flops_of_gpu("NVIDIA H100 80GB HBM3", v1::PRECISION_BF16) == 989e12);
  CHECK(peak_flops_of_gpu("NVIDIA H100 PCIe", v1::PRECISION_BF16) == 756e12);
  CHECK(peak_flops_of_gpu("NVIDIA A100-SXM4-80GB", v1::PRECISION_FP32) == 19.5e12);
  CHECK(peak_flops_of_gpu("NVIDIA RTX A1000", v1::PRECISION_BF16) == 0);
}

TEST_CASE("a core's peak doubles only in bf16, and only where its instructions do") {
  v1::NodeInfo node;
  node.set_cpu_peak_flops(2e11);
  CHECK(peak_flops_of_cpu_core(node, v1::PRECISION_BF16) == 2e11);
  node.set_cpu_doubles_in_bf16(true);
  CHECK(peak_flops_of_cpu_core(node, v1::PRECISION_BF16) == 4e11);
  CHECK(peak_flops_of_cpu_core(node, v1::PRECISION_FP32) == 2e11);
}

}  // namespace tlcoord::test
