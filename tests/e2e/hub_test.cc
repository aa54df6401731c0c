#include "tests/support/hub.h"

#include <array>
#include <thread>

#include "common/base/host.h"
#include "tests/support/catch.h"

namespace tlcoord::test {
namespace {

const std::string kByName = "model={name: acme/tiny}";

fs::path snapshot_in(const fs::path& home, const fs::path& commit) {
  return home / "hub/models--acme--tiny/snapshots" / commit.filename();
}

// A sharded model with a tokenizer, among files that no job needs.
fs::path publish_tiny(StandInHub& hub) {
  const fs::path commit = hub.publish("acme/tiny", golden("llama"));
  for (const char* name :
       {"LICENSE", "README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx",
        "onnx/config.json", "original/model.safetensors", "original/tokenizer.model"})
    hub.write(commit / name, name);
  return commit;
}

// A machine's variables, with a Python that notes each of its starts in `home`/starts.
Environment counting_starts(const StandInHub& hub, const Scratch& home) {
  const fs::path python =
      fs::path(sibling_program("tlcoord")).parent_path() / "../lib/tlcoord/venv/bin/python";
  write_file(home / "python",
             fmt::format("#!/bin/sh\necho >> '{}'\nexec '{}' \"$@\"\n", home.write("starts", "").string(),
                         python.string()),
             0755);
  Environment environment = hub.environment(home.path());
  environment["TLCOORD_PYTHON"] = home / "python";
  return environment;
}

}  // namespace

TEST_CASE(
    "a model by name trains as its folder does, from only the files that it needs, and keeps its commit") {
  StandInHub hub;
  const fs::path commit = publish_tiny(hub);
  const Scratch home;
  const Environment machine = hub.environment(home.path());
  const JobFolder job("llama");

  CHECK(tlcoord(job.command("plan", {kByName}), machine).code == 0);
  CHECK_THAT(tlcoord(job.command("preview", {kByName}), machine).out, has("Sample 1"));
  CHECK_THAT(hub.take_requests(), has("config.json") && !has(".safetensors\n"));

  job.run({kByName, "train.steps=3"}, {}, machine);
  CHECK(list_folder(snapshot_in(home.path(), commit)) == Words{"LICENSE"} + list_folder(golden("llama")));
  CHECK(contents(job.output() / "model/LICENSE") == "LICENSE");
  for (const char* record : {"job.yaml", ".run.json"})
    CHECK_THAT(contents(job.output() / record), has(commit.filename()) && !has(home.path()));

  const fs::path later = hub.publish("acme/tiny", golden("qwen2"));
  REQUIRE(tlcoord({"run", job.output() / "job.yaml", "--set", "train.steps=4"}, machine).code == 0);
  CHECK_THAT(job.try_run({kByName, "model.revision=" + later.filename().string()}, {}, machine).err,
             has("another model") && has(commit.filename()));

  // On a machine without the model, the run's own files are enough.
  const Scratch other;
  const Environment other_machine = counting_starts(hub, other);
  job.run({kByName, "export.dtype=fp32"}, {}, other_machine);
  check_same_curve(job.metrics(), golden_metrics("llama"), 1e-5);
  job.run({kByName, "task=evaluate"}, {}, other_machine);
  CHECK_THAT(json_in(job.output() / "evaluation.json")["loss"].get<double>(),
             near(job.lines().back()["validation_loss"], 1e-5));
  CHECK(contents(other / "starts").empty());

  job.run({kByName, "train.steps=1"}, {"--fresh"}, machine);
  CHECK_THAT(contents(job.output() / "job.yaml"), has(later.filename()));
}

TEST_CASE("a LoRA run gets its base model's commit again on any machine that lacks it") {
  StandInHub hub;
  const fs::path commit = publish_tiny(hub);
  const JobFolder job("llama");
  const auto on_new_machine = [&] {
    fs::remove_all(job / "home");
    return hub.environment(job / "home");
  };
  job.run({kByName, "lora=true", "train.steps=1"}, {}, hub.environment(job / "first"));
  hub.publish("acme/tiny", golden("qwen2"));
  job.run({kByName, "lora=true", "train.steps=2", "export.merge=false"}, {}, on_new_machine());
  const Json adapter = json_in(job.output() / "adapter/adapter_config.json");
  CHECK(adapter["base_model_name_or_path"] == "acme/tiny");
  CHECK(adapter["revision"] == commit.filename().string());
  CHECK_THAT(contents(job.output() / ".run.json"), !has("snapshots"));

  const auto check_score = [&](const Words& settings, const fs::path& output, const Environment& machine) {
    job.run(settings + Words{"task=evaluate", "output=" + output.string()}, {}, machine);
    CHECK_THAT(json_in(output / "evaluation.json")["loss"].get<double>(),
               near(job.lines().back()["validation_loss"], 1e-5));
  };
  check_score({kByName}, job.output(), on_new_machine());
  REQUIRE(tlcoord({"export", job.output(), job / "merged", "--dtype", "fp32"}, on_new_machine()).code == 0);
  check_score({"model.path=merged"}, job / "a", {});
  check_score({"model.path=" + job.checkpoint(job.checkpoints().back()).string()}, job / "b",
              hub.environment(job / "home"));
}

TEST_CASE("a gated model takes the job's token and cache, shows the token nowhere, and then works offline") {
  StandInHub hub;
  const fs::path commit = publish_tiny(hub);
  hub.write("acme/tiny/gated", "hf_secret");
  const JobFolder job("llama");
  const Environment machine = hub.environment(job / "unused");
  Environment with_home = machine;
  with_home["HOME"] = job.path();
  const Words gated = {kByName, "train.steps=1", "env={HF_HUB_CACHE: '~/own/${PART}', PART: hub}"};
  CHECK_THAT(job.try_run(gated, {}, with_home).err, has("acme/tiny is gated") && has("hf auth login"));
  CHECK_THAT(job.try_run(gated + Words{"env.HF_TOKEN=hf_wrong"}, {}, with_home).err,
             has("the token in use") && !has("hf_wrong"));

  const Result trained = job.run(gated + Words{"env.HF_TOKEN=hf_secret"}, {}, with_home);
  CHECK_THAT(
      trained.out + trained.err + contents(job.output() / "job.yaml") + contents(job.output() / "run.log"),
      !has("hf_secret"));
  CHECK(fs::exists(snapshot_in(job / "own", commit) / "tokenizer.json"));

  hub.take_requests();
  job.write("prompts.jsonl", R"({"prompt": "the"})");
  const Words offline = gated + Words{"env.HF_HUB_OFFLINE=1", "output=base"};
  job.run(offline + Words{"task=evaluate"}, {}, with_home);
  CHECK(json_in(job / "base/evaluation.json")["model"] == "acme/tiny@" + commit.filename().string());
  job.run(offline + Words{"task=generate", "generate={prompts: prompts.jsonl, max_new_tokens: 2}"}, {},
          with_home);
  CHECK(json_lines(job / "base/completions.jsonl").size() == 1);
  CHECK(hub.take_requests().empty());
}

TEST_CASE("a model that cannot be had is refused with the cure, before any weights are fetched", "[light]") {
  StandInHub hub;
  publish_tiny(hub);
  const fs::path pickled = hub.publish("acme/pickled", golden("tied"));
  fs::rename(pickled / "model.safetensors", pickled / "pytorch_model.bin");
  hub.write(hub.publish("acme/bert", golden("tied")) / "config.json", R"({"model_type": "bert"})");
  const JobFolder job("llama");
  job.copy(golden("tied"), "local");
  for (const auto& [setting, message] : std::vector<std::pair<std::string, std::string>>{
           {"model.name=acme/tinny", "the Hub has no model acme/tinny"},
           {"model.revision=v9", "no branch, tag or commit 'v9'"},
           {"model.name=acme/pickled", "acme/pickled has no model.safetensors"},
           {"model.name=acme/bert", "acme/bert/config.json: model_type is \"bert\""},
           {"env.HF_HUB_OFFLINE=1", "offline mode is on"},
           {"env.HF_HUB_CACHE=/dev/null/hub", "cannot be kept in /dev/null/hub"},
           {"model={path: acme/tiny}", "as model.name"},
           {"model.name=local", "give it as model.path"},
           {"model.name=/models/tiny", "model.path"},
           {"model.name=https://huggingface.co/acme/tiny", "did you mean acme/tiny"},
           {"model.revision=../x", "model.revision"}}) {
    const Result result = job.try_run({kByName, setting}, {}, hub.environment(job / "home"));
    INFO(setting);
    CHECK(result.code == 2);
    CHECK_THAT(result.err, has(message));
  }
  CHECK_THAT(hub.take_requests(), !has(".safetensors\n") && !has(".bin"));
}

TEST_CASE("every node fetches the pinned commit, however slowly, and a restart starts no Python") {
  StandInHub hub;
  const fs::path commit = publish_tiny(hub);
  hub.write("hold", "");
  const std::array<Scratch, 2> homes;
  TestCluster cluster;
  cluster.start_worker("a", 1, {}, counting_starts(hub, homes[0]));
  cluster.start_worker("b", 1, {}, counting_starts(hub, homes[1]));
  const JobFolder job("llama");
  const std::string id =
      cluster.submit(job, layout(2, 1, 1, {kByName, kEndless, "communication.timeout=4s"}));
  eventually("the second node's download", [&] {
    const Json status = cluster.status(id);
    return status["state"] == "starting" && status["reason"].get<std::string>().ends_with("%)");
  });
  hub.publish("acme/tiny", golden("qwen2"));
  std::this_thread::sleep_for(std::chrono::seconds(5));  // longer than a collective may wait
  fs::remove(hub / "hold");
  const pid_t victim = cluster.running(id)["ranks"][1]["pid"];

  const auto starts = [&] { return contents(homes[0] / "starts") + "," + contents(homes[1] / "starts"); };
  const std::string before = starts();
  kill(victim, SIGKILL);
  cluster.running(id, 1);
  require_more_steps(job);
  CHECK(starts() == before);
  CHECK(cluster.status(id)["failures"].size() == 1);
  for (const Scratch& home : homes)
    CHECK(list_folder(snapshot_in(home.path(), commit).parent_path()) == Words{commit.filename()});
}

TEST_CASE("tokenize takes the tokenizer of a model on the Hub", "[light]") {
  StandInHub hub;
  publish_tiny(hub);
  const Scratch scratch;
  const auto tokens_with = [&](const std::string& tokenizer) {
    const Words command = {"tokenize", scratch.write("a.txt", "the text"), "--output", scratch / "a.tokens"};
    const Result result =
        tlcoord(command + Words{"--tokenizer", tokenizer}, hub.environment(scratch / "home"));
    INFO(result.err);
    REQUIRE(result.code == 0);
    return contents(scratch / "a.tokens");
  };
  CHECK(tokens_with("acme/tiny") == tokens_with(golden("llama")));
  CHECK_THAT(hub.take_requests(), !has(".safetensors\n"));
}

}  // namespace tlcoord::test
