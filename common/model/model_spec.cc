#include "common/model/model_spec.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "proto/model.proto.h"

namespace tlcoord {
namespace {

using Parallelism = LinearSpec::Parallelism;

NormSpec norm_spec(const v1::Architecture& model, std::string name) {
  return {.name = std::move(name),
          .size = model.hidden_size(),
          .epsilon = static_cast<float>(model.norm_epsilon()),
          .has_bias = model.layer_norm(),
          .gain_offset = model.norm_gain_offset()};
}

NormSpec qk_norm_spec(const v1::Architecture& model, std::string name) {
  NormSpec norm = norm_spec(model, std::move(name));
  norm.size = model.head_dim();
  norm.has_bias = false;
  norm.is_per_head = true;
  return norm;
}

VocabularyTableSpec table_spec(const v1::Architecture& model, const char* name) {
  return {name, model.vocab_size(), model.hidden_size(), model.init_std(), model.tied_embeddings()};
}

EmbeddingSpec embedding_spec(const v1::Architecture& model) {
  EmbeddingSpec spec{.table = table_spec(model, "tokens.weight"),
                     .learned_positions = model.learned_positions() ? model.max_positions() : 0};
  if (model.has_embedding_scale()) spec.scale = model.embedding_scale();
  if (model.has_padding_token()) spec.padding_token = model.padding_token();
  return spec;
}

// `prefix` is "layers.N.".
AttentionSpec attention_spec(const v1::Architecture& model, int layer, const std::string& prefix) {
  const int type = model.type_of_layer(layer);
  const int64_t query_size = int64_t{model.heads()} * model.head_dim();
  const int64_t kv_size = int64_t{model.kv_heads()} * model.head_dim();
  AttentionSpec spec{.heads = model.heads(),
                     .kv_heads = model.kv_heads(),
                     .head_dim = model.head_dim(),
                     .score_scale = static_cast<float>(model.score_scale() /
                                                       (model.divides_scores_by_depth() ? layer + 1 : 1)),
                     .window = model.layer_types(type).window(),
                     .norm = norm_spec(model, prefix + "attention_norm"),
                     .qkv = {Parallelism::kColumn,
                             model.hidden_size(),
                             {{prefix + "query", query_size},
                              {prefix + "key", kv_size, model.kv_heads()},
                              {prefix + "value", kv_size, model.kv_heads()}},
                             model.qkv_bias(),
                             model.init_std()},
                     .output = {.projection = {Parallelism::kRow,
                                               query_size,
                                               {{prefix + "attention_out", model.hidden_size()}},
                                               model.attention_out_bias(),
                                               model.output_init_std()}}};
  if (model.qk_norm())
    spec.qk_norms = {qk_norm_spec(model, prefix + "query_norm"), qk_norm_spec(model, prefix + "key_norm")};
  if (model.post_norms()) spec.output.post_norm = norm_spec(model, prefix + "attention_post_norm");
  return spec;
}

MlpSpec mlp_spec(const v1::Architecture& model, const std::string& prefix) {
  const int64_t size = model.intermediate_size();
  MlpSpec spec{.intermediate_size = size,
               .norm = norm_spec(model, prefix + "mlp_norm"),
               .up = {Parallelism::kColumn,
                      model.hidden_size(),
                      {{prefix + "up", size}},
                      model.mlp_bias(),
                      model.init_std()},
               .output = {.projection = {Parallelism::kRow,
                                         size,
                                         {{prefix + "down", model.hidden_size()}},
                                         model.mlp_bias(),
                                         model.output_init_std()},
                          .ends_layer = true}};
  if (model.activation() != v1::Architecture::GELU) {
    spec.gate = model.activation() == v1::Architecture::SWIGLU ? Nonlinearity::kSilu : Nonlinearity::kGelu;
    spec.up.outputs.push_back({prefix + "gate", size});
  }
  if (model.post_norms()) spec.output.post_norm = norm_spec(model, prefix + "mlp_post_norm");
  return spec;
}

MoeSpec moe_spec(const v1::Architecture& model, const std::string& prefix, int sparse_index) {
  const v1::Experts& experts = model.experts();
  return {.prefix = prefix,
          .sparse_index = sparse_index,
          .experts = experts.count(),
          .experts_per_token = experts.per_token(),
          .intermediate_size = experts.intermediate_size(),
          .renormalizes = experts.renormalizes(),
          .init_std = model.init_std(),
          .norm = norm_spec(model, prefix + "mlp_norm")};
}

LmHeadSpec lm_head_spec(const v1::Architecture& model) {
  LmHeadSpec spec{.norm = norm_spec(model, "final_norm"),
                  .table = table_spec(model, model.tied_embeddings() ? "tokens.weight" : "head.weight")};
  if (model.has_logit_soft_cap()) spec.soft_cap = model.logit_soft_cap();
  return spec;
}

RopeSpec rope_spec(const v1::Rope& rope) {
  return {.frequencies = {rope.frequencies().begin(), rope.frequencies().end()},
          .amplitude = rope.amplitude(),
          .long_frequencies = {rope.long_frequencies().begin(), rope.long_frequencies().end()},
          .original_positions = rope.original_positions()};
}

}  // namespace

ModelSpec::ModelSpec(const v1::Architecture& architecture) : hidden_size_(architecture.hidden_size()) {
  // Layer types that differ only in their window share a cos/sin cache.
  std::vector<std::optional<int>> rope_of_type;
  for (const v1::LayerType& type : architecture.layer_types()) {
    rope_of_type.emplace_back();
    if (!type.has_rope()) continue;
    const RopeSpec rope = rope_spec(type.rope());
    const auto index = std::ranges::find(ropes_, rope) - ropes_.begin();
    if (index == std::ssize(ropes_)) ropes_.push_back(rope);
    rope_of_type.back() = index;
  }

  blocks_.reserve(2 * architecture.layers() + 2);
  blocks_.emplace_back(embedding_spec(architecture));
  for (int layer = 0; layer < architecture.layers(); ++layer) {
    const std::string prefix = fmt::format("layers.{}.", layer);
    AttentionSpec attention = attention_spec(architecture, layer, prefix);
    attention.rope = rope_of_type[architecture.type_of_layer(layer)];
    for (LinearSpec* linear : {&attention.qkv, &attention.output.projection})
      add_adapters(architecture, prefix, *linear);
    layer_starts_.push_back(std::ssize(blocks_));
    blocks_.emplace_back(std::move(attention));

    if (architecture.layer_types(architecture.type_of_layer(layer)).is_sparse()) {
      blocks_.emplace_back(moe_spec(architecture, prefix, sparse_layers_++));
    } else {
      MlpSpec mlp = mlp_spec(architecture, prefix);
      for (LinearSpec* linear : {&mlp.up, &mlp.output.projection})
        add_adapters(architecture, prefix, *linear);
      blocks_.emplace_back(std::move(mlp));
    }
  }
  layer_starts_.push_back(std::ssize(blocks_));
  blocks_.emplace_back(lm_head_spec(architecture));
}

void ModelSpec::add_adapters(const v1::Architecture& architecture, const std::string& prefix,
                             LinearSpec& layer) {
  if (!architecture.has_adapters()) return;
  const v1::Adapters& stated = architecture.adapters();
  LinearSpec::Adapters adapters{.rank = stated.rank(), .scale = stated.scale()};
  for (int64_t output = 0; output < std::ssize(layer.outputs);) {
    const std::string name = layer.outputs[output].name.substr(prefix.size());
    const auto target = std::ranges::find_if(stated.targets(), [&](const v1::Adapters::Target& each) {
      return std::ranges::count(each.outputs(), name) > 0;
    });
    if (target == stated.targets().end()) {
      ++output;
    } else {
      adapters.adapted.push_back({output, output + target->outputs_size()});
      output = adapters.adapted.back().end;
    }
  }
  low_rank_size_ = std::max(low_rank_size_, adapters.rank * std::ssize(adapters.adapted));
  layer.adapters = std::move(adapters);
}

Range ModelSpec::layer_around(int64_t block) const {
  const auto next = std::ranges::upper_bound(layer_starts_, block);
  if (next == layer_starts_.begin() || next == layer_starts_.end()) return {block, block + 1};
  return {*(next - 1), *next};
}

int64_t ModelSpec::layer_index(int64_t block) const {
  return std::ranges::upper_bound(layer_starts_, block) - layer_starts_.begin() - 1;
}

ParameterSpecs ModelSpec::parameters_of(int64_t block) const {
  ParameterSpecs parameters;
  std::visit([&](const auto& spec) { spec.add_parameters(parameters); }, blocks_[block]);
  for (ParameterSpec& parameter : parameters) parameter.is_frozen = has_adapters() && !parameter.is_adapter;
  return parameters;
}

ParameterSpecs ModelSpec::parameters() const {
  ParameterSpecs all;
  for (int64_t block = 0; block < std::ssize(blocks_); ++block)
    std::ranges::move(parameters_of(block), std::back_inserter(all));
  std::erase_if(all, [](const ParameterSpec& parameter) { return parameter.is_tied_copy; });
  return all;
}

int64_t ModelSpec::parameter_count() const {
  int64_t count = 0;
  for (const ParameterSpec& parameter : parameters()) count += parameter.rows * parameter.cols;
  return count;
}

int64_t ModelSpec::trained_parameter_count() const {
  int64_t count = 0;
  for (const ParameterSpec& parameter : parameters()) {
    if (!parameter.is_frozen) count += parameter.rows * parameter.cols;
  }
  return count;
}

int64_t ModelSpec::active_parameter_count() const {
  const BlockCost cost = cost_of(all_blocks(), 1);
  return parameter_count() - static_cast<int64_t>(cost.expert_weights - cost.expert_work);
}

BlockBuffers ModelSpec::buffers_of(int64_t block, ActivationArena& arena) const {
  return std::visit([&](const auto& spec) -> BlockBuffers { return spec.buffers(arena); }, blocks_[block]);
}

BlockCost ModelSpec::cost_of(Range blocks, int64_t sequence_length) const {
  BlockCost sum;
  for (int64_t block = blocks.begin; block < blocks.end; ++block)
    sum += std::visit([&](const auto& spec) { return spec.cost(sequence_length); }, blocks_[block]);
  return sum;
}

std::optional<std::string> ModelSpec::tp_problem(int tp) const {
  for (const BlockSpec& block : blocks_) {
    if (auto problem = std::visit([&](const auto& spec) { return spec.tp_problem(tp); }, block))
      return problem;
  }
  return std::nullopt;
}

}  // namespace tlcoord
