#include <csignal>

#include "common/base/text.h"
#include "tests/support/generation.h"

namespace tlcoord::test {
namespace {

Json completions_of(const std::string& name, const Words& overrides) {
  INFO(name << " with " << join(overrides, " "));
  const GenerationJob job(name);
  job.run(overrides);
  return job.completions();
}

Json greedy(const std::string& name) { return golden_case("generation.json", name)["completions"]; }

}  // namespace

TEST_CASE("each family generates Transformers' greedy tokens, alone and sharded") {
  Words names = kGoldenFamilies;
  names.emplace_back("tied");
  for (const std::string& name : names) {
    CHECK(completions_of(name, {}) == greedy(name));
    CHECK(completions_of(name, layout(2, 2, 2, {"generate.max_batch_size=4"})) == greedy(name));
  }
}

TEST_CASE("a completion has its text, and ends with an end token or with the sequence") {
  const GenerationJob job("text");
  CHECK_THAT(job.run().out, has("3 completions"));
  CHECK(job.completions() == job.expected["completions"]);
  CHECK(job.completions("text") == job.expected["texts"]);
  job.copy(golden("llama"), "model");
  job.write("model/generation_config.json", R"({"eos_token_id": 2})");
  CHECK_THAT(job.run({"model.path=model", "output=other"}).err, has("end token, 0, is not the model's"));

  const GenerationJob ending("qwen3");
  const Json first = ending.expected["completions"][0];
  const int32_t end = first[3];
  ending.copy(golden("qwen3"), "model");
  ending.write("model/generation_config.json", Json{{"eos_token_id", {999, end}}}.dump());
  CHECK_THAT(ending.run({"model.path=model", "data.sequence_length=42"}).err,
             has("stopped at data.sequence_length, 42"));
  CHECK(ending.completions()[0] == Json(first.begin(), std::find(first.begin(), first.end(), end) + 1));
  CHECK(ending.completions()[1].size() == 2);
  CHECK(ending.completions("text")[0].is_null());
}

TEST_CASE("sampled tokens depend on the seed, and not on the batch or the layout") {
  const auto sampled = [](Words overrides) {
    overrides.insert(overrides.begin(),
                     {"generate.temperature=0.8", "generate.top_k=50", "generate.top_p=0.9"});
    return completions_of("qwen3", overrides);
  };
  const Json usual = sampled({});
  for (const Words& each : {Words{"generate.max_batch_size=1"}, layout(3, 1, 1), layout(1, 2, 3),
                            layout(1, 1, 3, {"generate.max_batch_size=2"})}) {
    CHECK(sampled(each) == usual);
  }
  for (const char* other :
       {"generate.seed=1", "generate.temperature=2", "generate.top_k=0", "generate.top_p=0.5"}) {
    CHECK(sampled({other}) != usual);
  }
  for (const char* narrow : {"generate.top_k=1", "generate.top_p=1e-6"})
    CHECK(sampled({narrow}) == greedy("qwen3"));
}

TEST_CASE("the batch shrinks to the memory, and a layout that the model cannot take is refused") {
  const GenerationJob job("llama");
  const auto plan = [&](const Words& overrides) {
    return Json::parse(tlcoord(job.command("plan", overrides, {"--json"})).out);
  };
  const Json small = plan({"generate.max_batch_size=4"});
  const Words limit = {"resources.max_memory_per_device=" + small["ranks"][0]["memory"]["total"].dump()};
  CHECK(plan({})["micro_batch_size"] == 32);
  CHECK(plan(limit)["micro_batch_size"] == 4);
  CHECK(plan({"resources.world_size={min: 1, max: 64}"})["micro_batch_size"] == 32);
  job.run(limit);
  CHECK(job.completions() == greedy("llama"));
  CHECK_THAT(job.try_run(layout(1, 3, 1)).err, has("tp 3 does not divide the model's 4 attention heads"));
}

TEST_CASE("generation outlives killed ranks and a lost node, with each prompt written once") {
  constexpr int kTimes = 150;
  const Words sampling = {"generate.temperature=1", "generate.max_batch_size=4"};
  const GenerationJob calm("qwen3"), job("qwen3");
  for (const GenerationJob* each : {&calm, &job}) each->write_prompts(job.expected["prompts"], kTimes);
  calm.run(sampling);

  TestCluster cluster(kQuickHeartbeats);
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 1);
  const std::string id = cluster.submit(job, layout(1, 1, 2, sampling));
  for (int attempt = 0; attempt < 3; ++attempt) {
    const Json victim = cluster.running(id, attempt)["ranks"][attempt % 2];
    const size_t before = json_lines(job.file()).size();
    eventually("more completions", [&] { return json_lines(job.file()).size() > before; });
    if (attempt == 2) cluster.worker(victim["node"]).signal(SIGKILL);
    kill(victim["pid"], SIGKILL);
  }
  const Json status = cluster.finish(id);
  CHECK((status["state"] == "succeeded" && status["restarts"] == 3 && status["step"] == 11 * kTimes));
  CHECK((job.completions() == calm.completions()));
}

TEST_CASE("generation goes on after version 1's whole lines, and never mixes settings") {
  const GenerationJob job("mistral");
  job.copy(source_path("tests/fixtures/completions-v1"), "out");
  const std::string before = contents(job.file());
  for (const std::string other : {"generate.temperature=1", "generate.max_new_tokens=3"})
    CHECK_THAT(job.try_run({other}).err, has("was made with another " + split(other, '=')[0]));
  CHECK_THAT(job.try_run({"model.path=" + golden("qwen2").string()}).err, has("another model"));
  CHECK(contents(job.file()) == before);

  CHECK_THAT(job.run(layout(2, 1, 1)).err, has("already holds 4 of 11 completions"));
  CHECK(job.completions() == greedy("mistral"));
  CHECK_THAT(job.run().out, has("0 new tokens"));
  fs::remove(job.output() / ".completions.json");
  CHECK_THAT(job.try_run().err, has("tlcoord did not write it"));
}

}  // namespace tlcoord::test
