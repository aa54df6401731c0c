// An export behaves in other tools as its source did.

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

// The golden Llama, with a text to train on.
struct ChatModelJob : JobFolder {
  Words settings = {"model.path=" + copy(golden("llama"), "base").string(), "train.steps=1",
                    "data.validation=[]",
                    "data.train=" + write("a.jsonl", R"({"prompt": "a", "completion": "b"})").string()};
};

}  // namespace

TEST_CASE("an export has its source's templates, tokenizer files and licence") {
  const bool is_tokenizer_apart = GENERATE(false, true);
  ChatModelJob job;
  const std::string home = is_tokenizer_apart ? "tokenizer/" : "base/";
  const Words names = {"chat_template.jinja", "additional_chat_templates/tools.jinja", "tokenizer.model"};
  for (const std::string& name : names) job.write(home + name, "the " + name);
  job.write("base/LICENSE", "terms");
  if (is_tokenizer_apart) {
    fs::rename(job / "base/tokenizer.json", job / "tokenizer/tokenizer.json");
    job.settings.push_back("data.tokenizer=" + (job / "tokenizer/tokenizer.json").string());
  }
  job.run(job.settings);
  fs::remove_all(job / home);
  REQUIRE(tlcoord({"export", job.output(), job / "later"}).code == 0);
  for (const fs::path& folder : {job.output() / "model", job / "later"}) {
    for (const std::string& name : names) CHECK(contents(folder / name) == "the " + name);
    CHECK(contents(folder / "LICENSE") == "terms");
  }
}

TEST_CASE("an export stops at the end token that training taught") {
  ChatModelJob job;
  const Json other = json_in(job / "base/tokenizer.json")["added_tokens"].back();
  REQUIRE(other["id"] != json_in(job / "base/config.json")["eos_token_id"]);
  job.write("base/tokenizer_config.json", Json{{"eos_token", other["content"]}}.dump());
  job.write("base/generation_config.json", R"({"eos_token_id": 0})");
  job.run(job.settings);
  for (const char* name : {"config.json", "generation_config.json"}) {
    const Json ends = json_in(job.output() / "model" / name)["eos_token_id"];
    CHECK(std::count(ends.begin(), ends.end(), other["id"]) == 1);
  }
}

TEST_CASE("an export has its source's type, unless the job or the command names another") {
  const ChatModelJob job;
  const auto types_in = [](const fs::path& folder, const char* file = "model.safetensors") {
    const std::string header = contents(folder / file).substr(0, 400);
    const size_t at = header.find(R"("dtype":")") + 9;
    return header.substr(at, header.find('"', at) - at) + " " +
           text_of(json_in(folder / "config.json")["dtype"]);
  };
  job.run(job.settings);
  CHECK(types_in(job.output() / "model") == "BF16 bfloat16");
  job.run(job.settings + Words{"export.dtype=fp32"});  // a finished run only exports again
  CHECK(types_in(job.output() / "model") == "F32 float32");
  REQUIRE(
      tlcoord({"export", job.output(), job / "half", "--dtype", "fp16", "--max-shard-size", "30KB"}).code ==
      0);
  CHECK(types_in(job / "half", "model-00001-of-00002.safetensors") == "F16 float16");

  const auto loss_of = [&](const fs::path& model) {
    job.run({"task=evaluate", "model.path=" + model.string(), "output=" + (job / "scores").string(),
             "data.validation=" + (job / "a.jsonl").string()});
    return json_in(job / "scores/evaluation.json")["loss"].get<double>();
  };
  CHECK_THAT(loss_of(job / "half"), near(loss_of(job.output() / "model"), 1e-3));
}

TEST_CASE("a folder with a PEFT adapter beside its weights is refused") {
  const ChatModelJob job;
  job.write("base/adapter_config.json", R"({"peft_type": "LORA"})");
  job.write("base/adapter_model.safetensors", "");
  CHECK_THAT(job.try_run(job.settings).err, has("model.adapter"));
  CHECK(job.lines().empty());
}

}  // namespace tlcoord::test
