// LoRA as whole jobs. The golden adapters and their curves are PEFT's.

#include <csignal>
#include <map>

#include "tests/support/generation.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

const Words kGenerate = {"task=generate", "generate={prompts: prompts.jsonl, max_new_tokens: 6}"};

// The golden Llama, which is stored in bf16, in a folder that a test may change.
struct LoraJob : JobFolder {
  LoraJob() : JobFolder("llama") {
    Json job = json_in(path() / "job.json");
    job["model"]["path"] = copy(golden("llama"), "base");
    job["lora"] = {{"rank", 4}};
    write("job.json", job.dump());
    write("prompts.jsonl", R"({"prompt": "The ranks"})");
  }

  double evaluate(const Words& settings = {}, const std::string& folder = "out") const {
    run(Words{"task=evaluate", "output=" + (path() / folder).string()} + settings);
    return json_in(path() / folder / "evaluation.json")["loss"];
  }
  std::string adapter() const { return contents(output() / "adapter/adapter_model.safetensors"); }
  double final_loss() const { return metrics().back()["validation_loss"]; }
};

}  // namespace

TEST_CASE("an adapter of PEFT's is trained further as in PEFT, on one rank and on 2 × 2 × 2") {
  const std::string name =
      GENERATE("lora_gpt2", "lora_llama", "lora_qwen2", "lora_phi3", "lora_gemma3", "lora_mixtral");
  for (const int size : {1, 2}) {
    INFO(name << " " << size);
    const JobFolder job(name);
    job.run(layout(size, size, size, {"model.adapter=" + golden(name).string(), "export.dtype=fp32"}));
    check_same_curve(job.metrics(), golden_metrics(name), 1e-5);
    if (size == 1) continue;
    for (const char* result : {"model.path=out/model", "model.adapter=out/adapter"}) {
      job.run({"task=evaluate", result});
      CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
                 near(golden_metrics(name).back()["validation_loss"], 1e-5));
    }
  }
}

TEST_CASE("an adapter of PEFT's generates as in PEFT") {
  const std::string name = GENERATE("lora_llama", "lora_qwen2");
  const GenerationJob job(name);
  job.run(
      layout(1, name == "lora_llama" ? 2 : 1, 1,
             {"model.path=" + golden(name.substr(5)).string(), "model.adapter=" + golden(name).string()}));
  CHECK(job.completions() == job.expected["completions"]);
}

TEST_CASE("a LoRA run's output is evaluated and run with its trained adapter, from whatever is left of it") {
  const LoraJob job;
  const Result trained = job.run({"export.merge=false"});
  CHECK_THAT(trained.out, has("rank 4 on q_proj") && has("frozen in bfloat16") && has("The adapter is in") &&
                              !has("the model is in"));
  CHECK(!path_exists(job.output() / "model"));
  CHECK(job.evaluate({}, "untrained") > job.final_loss() + 0.01);
  CHECK_THAT(job.evaluate(), near(job.final_loss(), 1e-6));
  const std::string checkpoint = job.checkpoint(job.checkpoints().back());
  CHECK_THAT(job.evaluate({"model.path=" + checkpoint}, "apart"), near(job.final_loss(), 1e-6));
  REQUIRE(tlcoord({"export", job.output(), job / "again", "--adapter"}).code == 0);
  CHECK((contents(job / "again/adapter_model.safetensors") == job.adapter()));

  job.run(kGenerate);
  const std::string completions = contents(job.output() / "completions.jsonl");
  fs::remove_all(job.output() / "adapter");
  job.run(kGenerate, {"--fresh"});  // from the checkpoint
  CHECK(contents(job.output() / "completions.jsonl") == completions);

  // job.yaml runs as it is, and here exports again.
  REQUIRE(tlcoord({"run", job.output() / "job.yaml", "--set", "export.merge=true"}).code == 0);
  CHECK(json_in(job.output() / "model/config.json")["dtype"] == "bfloat16");
  fs::rename(job / "base", job / "moved");
  CHECK_THAT(job.evaluate(), near(job.final_loss(), kBf16Tolerance));  // the merged model
  CHECK_THAT(job.try_run({"train.steps=12"}).err, has("base"));
  CHECK_THAT(tlcoord({"export", job.output(), job / "merged"}).err, has("--base"));
  REQUIRE(tlcoord({"export", job.output(), job / "merged", "--base", job / "moved"}).code == 0);
  CHECK((contents(job / "merged/model.safetensors") == job.weights()));
}

TEST_CASE("a LoRA run resumes under another layout, but not with other adapters or another base") {
  const LoraJob straight;
  straight.run();
  const LoraJob job;
  job.run(layout(2, 2, 1, {"train.steps=4", "communication.sync=reduce_scatter"}));
  for (const auto& [change, named] :
       std::map<std::string, std::string>{{"lora.rank=8", "lora.rank 4, not 8"},
                                          {"lora.alpha=1", "lora.alpha 8, not 1"},
                                          {"lora.rslora=true", "lora.rslora false, not true"},
                                          {"lora.targets=[v_proj]", "down_proj, not v_proj"},
                                          {"lora=false", "lora true, not false"}})
    CHECK_THAT(job.try_run({change}).err, has(named));
  const fs::path weights = job / "base/model-00001-of-00002.safetensors";
  flip_bit(weights, 10'000);
  CHECK_THAT(job.try_run().err, has("another model to start from"));
  CHECK_THAT(tlcoord({"export", job.output(), job / "merged"}).err,
             has("not those that the adapter was trained on"));
  flip_bit(weights, 10'000);

  job.run(layout(1, 1, 3, {"export.merge=false"}));
  check_same_curve(job.metrics(), straight.metrics(), 1e-5);
  CHECK((path_exists(job.output() / "model-step-4") && !path_exists(job.output() / "model")));
  job.run({"lora.rank=8"}, {"--fresh"});
  CHECK(json_in(job.output() / "earlier-runs/1/adapter/adapter_config.json")["r"] == 4);
  CHECK(json_in(job.output() / "adapter/adapter_config.json")["r"] == 8);
}

TEST_CASE("a job's lora section must agree with its model.adapter") {
  const JobFolder job("lora_llama");
  const std::string adapter = "model.adapter=" + golden("lora_llama").string();
  CHECK_THAT(job.try_run({adapter, "lora.rank=16"}).err, has("lora.rank is 16, but the adapter"));
  CHECK_THAT(job.try_run({adapter, "lora.targets=[q_proj]"}).err, has("lora.targets is q_proj, but"));
  job.run({adapter, "lora=true", "train.steps=1"});
  REQUIRE(tlcoord({"run", job.output() / "job.yaml", "--set", "train.steps=10"}).code == 0);
  check_same_curve(job.metrics(), golden_metrics("lora_llama"), 1e-5);
  CHECK_THAT(job.try_run({"lora={rank: 3, alpha: 5}", "train.steps=11"}).err, has("another model.adapter"));
}

TEST_CASE("a killed LoRA job on 2 × 2 × 2 reloads its base, and goes on from a snapshot bit for bit") {
  const Words settings = layout(2, 2, 2,
                                {"model.adapter=" + golden("lora_llama").string(), "train.steps=100",
                                 "fault_tolerance={snapshot_every: 1, warm_restart: false}"});
  TestCluster cluster;
  cluster.start_worker("a", 4);
  cluster.start_worker("b", 4);
  const JobFolder job("lora_llama");
  const std::string id = cluster.submit(job, settings);
  const pid_t victim = cluster.running(id)["ranks"][5]["pid"];
  eventually("step 3", [&] { return job.last_step() >= 3; });
  kill(victim, SIGKILL);
  REQUIRE(cluster.finish(id)["state"] == "succeeded");
  CHECK(job.lines().back()["attempt"] == 1);
  CHECK_THAT(contents(job.output() / "run.log"), has("resuming from the snapshot"));

  const JobFolder undisturbed("lora_llama");
  undisturbed.run(settings);
  check_same_curve(job.metrics(), undisturbed.metrics(), 0);
  CHECK((job.weights() == undisturbed.weights()));
}

TEST_CASE("an elastic LoRA job grows") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const LoraJob job;
  const std::string id =
      cluster.submit(job, {kEndless, "resources.world_size={min: 1, max: 2}", "precision=bf16"});
  eventually("step 10", [&] { return job.last_step() >= 10; });
  cluster.start_worker("b", 1);
  eventually("a step of two ranks", [&] { return job.lines().back()["world_size"] == 2; });
  cluster.call({"cancel", id});
  cluster.finish(id);
  CHECK(job.metrics().back()["loss"] < job.metrics().front()["loss"]);
  CHECK(job.evaluate() < job.evaluate({}, "untrained"));
}

}  // namespace tlcoord::test
