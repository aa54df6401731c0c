// Gemma 3: the text models (gemma3_text), and the language model of the multimodal ones (gemma3).

#include <cmath>

#include "common/model/families/llama_style.h"
#include "common/model/families/rope_config.h"

namespace tlcoord {
namespace {

constexpr LlamaStyleDefaults kDefaults = {.vocab_size = 262208,
                                          .max_positions = 131072,
                                          .hidden_size = 2304,
                                          .intermediate_size = 9216,
                                          .layers = 26,
                                          .heads = 8,
                                          .kv_heads = 4,
                                          .head_dim = 256,
                                          .tied_embeddings = true,
                                          .padding_token = 0};

bool has_vision_tower(const Json& config) { return member(config, "model_type") == "gemma3"; }

// Unlike in other families, rope_scaling adds to the global layers' settings and does not replace them.
ConfigReader global_rope_section(const ConfigReader& config, ConfigReader section) {
  if (!config.has_section("rope_scaling")) return section;
  const ConfigReader scaling = config.section("rope_scaling");
  if (scaling.is_set("type") && !scaling.is_set("rope_type"))
    scaling.refuse("type", "Transformers 5 ignores this name in a Gemma 3 config; call it rope_type");
  section.update_from(scaling);
  return section;
}

// Global and local layers each have their own RoPE. Transformers 5 nests both in rope_parameters.
// Transformers 4 has rope_theta and rope_scaling for the global layers, and rope_local_base_freq for the
// local ones.
void add_layers(const ConfigReader& config, v1::Architecture& model) {
  const ConfigReader parameters = config.section("rope_parameters");
  for (const auto& entry : parameters.json().items()) {
    if (entry.key() != "full_attention" && entry.key() != "sliding_attention")
      parameters.refuse(entry.key(), "Gemma 3 has a section each for full_attention and sliding_attention");
  }
  v1::LayerType global;
  *global.mutable_rope() =
      read_rope(config, global_rope_section(config, parameters.section("full_attention")), model,
                {.theta = config.number("rope_theta", 1e6, 1, 1e30)});
  v1::LayerType local;
  local.set_window(config.count("sliding_window", 4096, kMaxRows));
  *local.mutable_rope() = read_rope(config, parameters.section("sliding_attention"), model,
                                    {.theta = config.number("rope_local_base_freq", 10000, 1, 1e30)});

  const std::vector<bool> listed = read_sliding_layers(config, model);
  const int period = config.count("sliding_window_pattern", 6, kMaxLayers);
  for (int layer = 0; layer < model.layers(); ++layer) {
    const bool is_local = listed.empty() ? (layer + 1) % period != 0 : listed[layer];
    add_layer(is_local ? local : global, model);
  }
}

void read_text_config(const ConfigReader& config, v1::Architecture& model) {
  // Transformers stores attn_logit_softcapping, but does not apply it.
  config.ignore({"attn_logit_softcapping", "cache_implementation", "_sliding_window_pattern"});
  config.one_of("hidden_activation", {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"});
  if (config.flag("use_bidirectional_attention", false))
    config.refuse("use_bidirectional_attention", "only causal decoders are supported");
  read_llama_style(config, kDefaults, model);
  model.set_embedding_scale(std::sqrt(model.hidden_size()));
  model.set_norm_gain_offset(1);
  model.set_post_norms(true);
  model.set_qk_norm(true);
  model.set_qkv_bias(config.flag("attention_bias", false));
  model.set_attention_out_bias(model.qkv_bias());
  model.set_score_scale(1 / std::sqrt(config.number("query_pre_attn_scalar", 256, 1e-6, 1e12)));
  model.set_activation(v1::Architecture::GEGLU);
  if (config.is_set("final_logit_softcapping"))
    model.set_logit_soft_cap(config.number("final_logit_softcapping", 0, 1e-3, 1e12));
  add_layers(config, model);
  // The engine could run it, but Transformers would refuse the export.
  if (model.hidden_size() % model.heads() != 0)
    config.refuse("num_attention_heads", "it must divide hidden_size");
}

void read_config(const ConfigReader& config, v1::Architecture& model) {
  if (!has_vision_tower(config.json())) return read_text_config(config, model);
  if (!config.has_section("text_config"))
    config.refuse("text_config", "a gemma3 model keeps its language model's settings there");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (config.has_section(key)) config.refuse(key, "it has no effect here; move it into text_config");
  }
  read_text_config(config.section("text_config"), model);
  // In Transformers, the multimodal model's head is tied by the top-level key, and has no soft cap.
  model.set_tied_embeddings(config.flag("tie_word_embeddings", true));
  model.clear_logit_soft_cap();
  config.notify(
      "only the language model of this Gemma 3 is trained and exported; the export has no vision tower");
}

void complete_export(const v1::Architecture& model, bool has_source_weights, Json& config) {
  if (has_vision_tower(config)) {
    Json text = member(config, "text_config");
    for (const char* key : {"bos_token_id", "eos_token_id"}) {
      if (!member(config, key).is_null()) text[key] = config[key];
    }
    text["tie_word_embeddings"] = model.tied_embeddings();
    text["final_logit_softcapping"] = nullptr;
    config = std::move(text);
  }
  if (!has_source_weights) unset_missing_special_tokens(config);
}

}  // namespace

Family gemma3_family() {
  Family family = llama_style_family("gemma3_text", "Gemma 3", "Gemma3ForCausalLM", read_config);
  family.model_types.emplace_back("gemma3");
  family.complete_export = complete_export;
  WeightNames& names = family.names;
  names.modules.insert(names.modules.begin(), {{"post_attention_layernorm", {"attention_post_norm"}},
                                               {"pre_feedforward_layernorm", {"mlp_norm"}},
                                               {"post_feedforward_layernorm", {"mlp_post_norm"}}});
  names.other_prefixes = {"language_model.model.", "language_model.", "model.language_model."};
  names.ignored_prefixes = {"vision_tower.", "multi_modal_projector."};
  names.multimodal_prefix = "model.language_model.";
  return family;
}

}  // namespace tlcoord
