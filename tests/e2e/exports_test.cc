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

TEST_CASE("a folder with a PEFT adapter beside its weights is refused") {
  const ChatModelJob job;
  job.write("base/adapter_config.json", R"({"peft_type": "LORA"})");
  job.write("base/adapter_model.safetensors", "");
  CHECK_THAT(job.try_run(job.settings).err, has("adapter"));
  CHECK(job.lines().empty());
}

}  // namespace tlcoord::test
