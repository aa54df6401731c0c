// Qwen3-MoE and Mixtral: Llama-style decoders whose layers have a mixture of experts.

#include <fmt/format.h>

#include <algorithm>

#include "common/model/families/llama_style.h"
#include "common/model/families/rope_config.h"

namespace tlcoord {
namespace {

constexpr int kMaxExperts = 1024;
constexpr int kMaxExpertsInAModel =
    1 << 16;  // each has three tensors in a checkpoint's headers, for three roles

struct ExpertDefaults {
  const char* count_key;
  int count;
  int per_token;
};

// Call it once the model has its number of layers.
v1::Experts read_experts(const ConfigReader& stated, const ExpertDefaults& defaults,
                         const v1::Architecture& model) {
  ConfigReader config = stated;
  // Transformers takes either name in both families.
  for (const char* alias : {"num_experts", "num_local_experts"})
    config.merge_alias(defaults.count_key, alias);
  // train.router_aux_loss alone decides whether the auxiliary loss is used.
  config.ignore({"output_router_logits"});

  v1::Experts experts;
  experts.set_count(config.count(defaults.count_key, defaults.count, kMaxExperts));
  if (experts.count() * model.layers() > kMaxExpertsInAModel)
    config.refuse(defaults.count_key, fmt::format("{} layers may have at most {} experts each",
                                                  model.layers(), kMaxExpertsInAModel / model.layers()));
  experts.set_per_token(config.count("num_experts_per_tok", defaults.per_token, kMaxExperts));
  if (experts.per_token() > experts.count())
    config.refuse("num_experts_per_tok",
                  fmt::format("a token cannot use {} experts when {} is {}", experts.per_token(),
                              defaults.count_key, experts.count()));
  experts.set_aux_loss_coefficient(config.number("router_aux_loss_coef", 0.001, 0, 1e6));
  return experts;
}

void read_qwen3_moe(const ConfigReader& config, v1::Architecture& model) {
  require_silu(config);
  read_llama_style(config,
                   {.vocab_size = 151936,
                    .max_positions = 32768,
                    .hidden_size = 2048,
                    .intermediate_size = 6144,
                    .layers = 24,
                    .kv_heads = 4},
                   model);
  model.set_qk_norm(true);
  model.set_qkv_bias(config.flag("attention_bias", false));
  model.set_attention_out_bias(model.qkv_bias());

  v1::Experts experts =
      read_experts(config, {.count_key = "num_experts", .count = 128, .per_token = 8}, model);
  experts.set_intermediate_size(config.count("moe_intermediate_size", 768, kMaxWidth));
  experts.set_renormalizes(config.flag("norm_topk_prob", false));

  // Unlike in Qwen3, Transformers gives the window to all layers, whatever max_window_layers says.
  config.ignore({"sliding_window", "max_window_layers"});
  v1::LayerType type;
  if (config.flag("use_sliding_window", false))
    type.set_window(config.nullable_count("sliding_window", 4096, 0, kMaxRows));
  *type.mutable_rope() = read_rope(config, model);

  const int period = config.count("decoder_sparse_step", 1, kMaxLayers);
  const std::vector<int> dense_layers = config.whole_numbers("mlp_only_layers", kMaxLayers);
  for (int layer = 0; layer < model.layers(); ++layer) {
    type.set_is_sparse((layer + 1) % period == 0 && std::ranges::count(dense_layers, layer) == 0);
    if (type.is_sparse()) *model.mutable_experts() = experts;
    add_layer(type, model);
  }
}

void read_mixtral(const ConfigReader& config, v1::Architecture& model) {
  require_silu(config);
  read_llama_style(config,
                   {.vocab_size = 32000,
                    .max_positions = 131072,
                    .intermediate_size = 14336,
                    .kv_heads = 8,
                    .norm_epsilon = 1e-5},
                   model);
  v1::Experts& experts = *model.mutable_experts() =
      read_experts(config, {.count_key = "num_local_experts", .count = 8, .per_token = 2}, model);
  experts.set_intermediate_size(model.intermediate_size());
  experts.set_renormalizes(true);
  if (config.fraction("router_jitter_noise", 0) > 0)
    config.notify("the model's config asks for router_jitter_noise; training uses none");

  const v1::Rope rope =
      read_rope(config, rope_section(config), model, {.theta = config.number("rope_theta", 1e6, 1, 1e30)});
  add_equal_layers(config, config.count("sliding_window", 0, kMaxRows), rope, model);
  model.mutable_layer_types(0)->set_is_sparse(true);
}

}  // namespace

Family qwen3_moe_family() {
  Family family = llama_style_family("qwen3_moe", "Qwen3-MoE", "Qwen3MoeForCausalLM", read_qwen3_moe);
  family.names.modules.insert(family.names.modules.end(), {{"mlp.gate", {"router"}},
                                                           {"mlp.experts.{}.gate_proj", {"experts.gate"}},
                                                           {"mlp.experts.{}.up_proj", {"experts.up"}},
                                                           {"mlp.experts.{}.down_proj", {"experts.down"}}});
  return family;
}

Family mixtral_family() {
  Family family = llama_style_family("mixtral", "Mixtral", "MixtralForCausalLM", read_mixtral);
  family.names.modules.insert(family.names.modules.end(),
                              {{"block_sparse_moe.gate", {"router"}},
                               {"block_sparse_moe.experts.{}.w1", {"experts.gate"}},
                               {"block_sparse_moe.experts.{}.w3", {"experts.up"}},
                               {"block_sparse_moe.experts.{}.w2", {"experts.down"}}});
  family.ignores_llama_tokenizer_class = true;
  return family;
}

}  // namespace tlcoord
