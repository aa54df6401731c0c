// LoRA's job keys, its plans, and the adapters that are accepted.

#include "common/model/lora.h"

#include <map>

#include "common/plan/forecast.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/job_model.h"
#include "common/weights/peft.h"
#include "coordinator/core/utilisation.h"
#include "proto/job/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/job_refusal.h"

namespace tlcoord::test {
namespace {

using Words = std::vector<std::string>;

const std::string kLlama =
    "model.config={model_type: llama, max_position_embeddings: 8192, num_key_value_heads: ";
const std::string kLlama8B = kLlama + "8, vocab_size: 128256, intermediate_size: 14336}";
const std::string kLlama70B = kLlama +
                              "8, vocab_size: 128256, hidden_size: 8192, intermediate_size: 28672, "
                              "num_hidden_layers: 80, num_attention_heads: 64}";
const std::string kSmolLm2 = kLlama +
                             "3, vocab_size: 49152, hidden_size: 576, intermediate_size: 1536, "
                             "num_hidden_layers: 30, num_attention_heads: 9, tie_word_embeddings: true}";

v1::Architecture golden_model(const std::string& name) {
  v1::ModelSource source;
  source.set_config_json(read_model_config(golden(name)));
  return parse_model_config(source).architecture;
}

}  // namespace

TEST_CASE("LoRA of Llama 8B fits one RTX 4090, and of 70B four H100s") {
  const bool is_large = GENERATE(false, true);
  Words settings = {is_large ? kLlama70B : kLlama8B, "data.sequence_length=2048",
                    "train.global_batch_size=32", is_large ? "hardware.gpu=H100" : "hardware.gpu=RTX 4090"};
  if (is_large) settings.insert(settings.end(), {"parallel=auto", "resources.world_size=4"});
  CHECK_THROWS_WITH(plan_job(small_job(settings)), has("has room for"));
  settings.emplace_back("lora=true");
  const v1::Plan plan = plan_job(small_job(settings));
  CHECK(ModelSpec(plan.architecture()).trained_parameter_count() == (is_large ? 207'093'760 : 41'943'040));
  CHECK(device_memory_needed(plan) < int64_t{is_large ? 75 : 23} << 30);
}

TEST_CASE("frozen weights are held once, in 16 bits where the source or the precision has that") {
  const auto memory_of = [](const char* stored, const Words& settings) {
    Words all = {kSmolLm2, "memory.strategy=basic"};
    all.insert(all.end(), settings.begin(), settings.end());
    v1::Job job = small_job(all);
    job.mutable_model()->set_stored_dtype(stored);
    return plan_job(job).stages(0).memory();
  };
  constexpr double kFrozen = 134'515'008;
  constexpr double kTrained = 4'884'480;
  for (const char* stored : {"bfloat16", "float16"})
    CHECK_THAT(1.0 * memory_of(stored, {"lora=true"}).parameters(), near(2 * kFrozen + 4 * kTrained, 1e-3));
  CHECK_THAT(1.0 * memory_of("float32", {"lora=true"}).parameters(), near(4 * kFrozen + 4 * kTrained, 1e-3));
  const v1::Memory mixed = memory_of("float32", {"lora=true", "precision=bf16"});
  CHECK_THAT(1.0 * mixed.parameters(), near(2 * kFrozen + 6 * kTrained, 1e-3));
  CHECK(mixed.gradients() == 4 * kTrained);
  CHECK(mixed.optimizer() == 8 * kTrained);
  CHECK(mixed.state() < 0.04 * memory_of("float32", {}).state());
  // The MLP's inputs are saved only for its adapters.
  CHECK(memory_of("float32", {"lora.targets=[q_proj]"}).activations() <
        0.85 * memory_of("float32", {"lora=true"}).activations());
}

TEST_CASE("the cost model and MFU leave out the gradients of frozen weights") {
  const v1::Job full = small_job({kSmolLm2, "data.sequence_length=128"});
  const v1::Job lora = small_job({kSmolLm2, "data.sequence_length=128", "lora=true"});
  CHECK_THAT(flops_per_token(plan_job(lora)) / flops_per_token(plan_job(full)), near(0.71, 0.02));
  CHECK(plan_job(lora).strategy() == v1::MEMORY_STRATEGY_STANDARD);
  CHECK(plan_job(lora).step_seconds() < 0.85 * plan_job(full).step_seconds());
}

TEST_CASE("lora.targets names modules as PEFT does") {
  const auto names = [](const std::string& targets) {
    return adapted_module_names(model_config_of(small_job({"lora.targets=" + targets})).architecture);
  };
  CHECK(names("all") == Words{"c_attn", "c_proj", "c_fc"});
  CHECK(names("all-linear") == names("all"));
  CHECK(names("[c_proj]") == Words{"c_proj"});
  CHECK(names("[mlp.c_proj, attn.c_attn]") == Words{"c_attn", "mlp.c_proj"});
  CHECK_THROWS_WITH(names("[c_atn]"),
                    has("only these modules of this model: c_attn, c_proj, c_fc; did you mean c_attn?"));
  CHECK_THROWS_WITH(names("[c_attn, lm_head]"), has("'lm_head'"));
}

TEST_CASE("LoRA's keys are refused by name where they cannot work") {
  const auto refusal = [](const Words& overrides) { return refusal_of(std::string(kSmallJob), overrides); };
  CHECK(refusal({"lora=true", "lora.rank=8"}) == "accepted");
  CHECK_THAT(refusal({"lora.rank=0"}), has("lora.rank"));
  CHECK_THAT(refusal({"lora.rank=5000"}), has("lora.rank is 5000"));
  CHECK_THAT(refusal({"lora.alpha=-1"}), has("lora.alpha is -1"));
  CHECK_THAT(refusal({"export.merge=false"}), has("applies only to LoRA"));
  CHECK_THAT(refusal({"lora=true", "export.merge=false"}), has("an adapter of random weights"));
  CHECK_THAT(refusal({"model.adapter=a"}), has("model.adapter needs the weights"));
  CHECK_THAT(refusal({"model={path: m, adapter: a}", "lora=false"}), has("remove 'lora: false'"));
  CHECK_THAT(refusal({"model={path: m, adapter: out/adapter}", "output=out"}),
             has("would overwrite model.adapter"));
}

TEST_CASE("an adapter that is more than plain LoRA, or of another model, is refused by name") {
  const Scratch scratch;
  const fs::path folder = scratch.copy(golden("lora_llama"), "adapter");
  const auto open_with = [&](const char* key, const Json& value) {
    Json config = json_in(golden("lora_llama") / kAdapterConfigName);
    config[key] = value;
    scratch.write("adapter/adapter_config.json", config.dump());
    return PeftAdapter(folder, golden_model("llama")).lora();
  };
  CHECK(open_with("lora_dropout", 0.1).targets_size() == 7);
  CHECK(open_with("a_later_option", nullptr).rank() == 3);
  for (const auto& [key, value] : std::map<std::string, Json>{{"use_dora", true},
                                                              {"bias", "all"},
                                                              {"peft_type", "IA3"},
                                                              {"task_type", "SEQ_CLS"},
                                                              {"modules_to_save", Json::array({"lm_head"})},
                                                              {"rank_pattern", Json::object({{"q_proj", 2}})},
                                                              {"layers_to_transform", 0},
                                                              {"init_lora_weights", "pissa"},
                                                              {"a_later_option", true},
                                                              {"target_modules", Json::array({"q_proj"})},
                                                              {"lora_alpha", "16"},
                                                              {"r", 2.5}})
    CHECK_THROWS_WITH(open_with(key.c_str(), value), has("adapter_config.json: " + key + " is "));
  CHECK_THROWS_WITH(open_with("r", 4), has("has shape [3, 16], but r = 4 on this model calls for [4, 16]"));

  v1::Architecture deeper = golden_model("llama");
  deeper.set_layers(4);
  deeper.add_type_of_layer(0);
  CHECK_THROWS_WITH(PeftAdapter(golden("lora_llama"), deeper), has("lacks 'layers.3."));
  deeper.set_layers(2);
  CHECK_THROWS_WITH(PeftAdapter(golden("lora_llama"), deeper), has("'layers.2.") && has("is no adapter"));
  CHECK_THROWS_WITH(PeftAdapter(golden("lora_llama"), golden_model("tied")), has("adapts none"));
  CHECK_THROWS_WITH(PeftAdapter(golden("llama"), deeper), has("has no adapter_config.json"));
}

}  // namespace tlcoord::test
