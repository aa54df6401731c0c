#include "worker/engine/model/decoder.h"

#include <cmath>

#include "common/plan/schedule.h"
#include "common/spec/architecture.h"
#include "worker/engine/model/rotary_angles.h"

namespace tlcoord {
namespace {

float attention_scale(const v1::Architecture& model, int64_t layer) {
  const double by_width = model.scale_attention() ? 1 / std::sqrt(head_width(model)) : 1;
  return static_cast<float>(model.scale_attention_by_layer() ? by_width / static_cast<double>(layer + 1)
                                                             : by_width);
}

}  // namespace

Decoder::Decoder(const v1::Plan& plan, const Chunk& part, Device& device, Communicator& tp,
                 const Parameters& parameters, const Workspace& workspace)
    : device_(device),
      tp_(tp),
      kept_(workspace.layout().slot),
      scratch_(workspace.layout().scratch),
      generation_(workspace.layout().generation),
      cached_sequences_(int64_t{plan.micro_batch_size()} * plan.micro_batches()),
      strategy_(strategy_of(plan)),
      puts_off_(splits_backward(plan.schedule())),
      has_gate_(has_gate(plan.architecture())),
      norm_epsilon_(static_cast<float>(plan.architecture().norm_epsilon())),
      angles_(workspace.scratch(scratch_.angles)) {
  const v1::Architecture& model = plan.architecture();
  const auto affine = [&](const std::string& name) {
    return Affine{parameters.weight(name + ".weight"), parameters.weight(name + ".bias")};
  };
  const auto vocabulary_shard = [&](const char* name) {
    vocabulary_ = parameters.layout().piece(name).box.rows;
    return parameters.weight(name);
  };

  if (angles_) device.upload(rotary_angles(model, angles_.rows).data(), angles_);
  if (part.embeds) {
    tokens_ = vocabulary_shard("tokens.weight");
    positions_ = parameters.weight("positions.weight");
  }
  for (int64_t layer = part.layers.begin; layer < part.layers.end; ++layer) {
    const auto own = [&](const char* name) { return affine(fmt::format("layers.{}.{}", layer, name)); };
    layers_.push_back({own("attention_norm"),
                       own("query"),
                       own("attention_out"),
                       own("mlp_norm"),
                       own("up"),
                       own("down"),
                       {own("query_norm").weight, own("key_norm").weight},
                       {.heads = model.heads() / tp.size(),
                        .scale = attention_scale(model, layer),
                        .group = model.heads() / kv_heads(model),
                        .window = window_of(model, layer)}});
  }
  if (part.has_head) {
    final_norm_ = affine("final_norm");
    head_ = vocabulary_shard(model.tied_embeddings() ? "tokens.weight" : "head.weight");
  }
}

void Decoder::forward(const Frame& frame, Tensor input, Tensor output) {
  input ? device_.copy(input, frame.kept(kept_.residual.front())) : embed(frame);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const LayerRegions& at = kept_.layers[index];
    spill_input(frame, index);
    fill_layer(frame, index);
    row_parallel(layers_[index].down, frame.kept(at.activated), frame.kept(at.middle),
                 frame.kept(kept_.residual[index + 1]));
  }
  output ? device_.copy(frame.kept(kept_.residual[layers_.size()]), output)
         : spill_input(frame, layers_.size());
}

void Decoder::backward(const Frame& frame, Range units, Tensor d_output, Tensor d_input) {
  const Tensor d_residual = frame.scratch(scratch_.d_residual);
  for (int64_t unit = units.end - 1; unit >= units.begin; --unit) {
    if (unit == this->units() - 1) {
      d_output ? device_.copy(d_output, d_residual) : head(frame, true);
    } else if (unit > 0) {
      recompute(frame, unit - 1);
      layer_backward(frame, unit - 1);
    } else if (d_input) {
      device_.copy(d_residual, d_input);
    } else {
      device_.embed_backward(frame.kept(kept_.tokens), d_residual, vocabulary_.begin, frame.sequence_length,
                             tokens_.gradient.first_rows(vocabulary_.size()), positions_.gradient);
    }
  }
}

void Decoder::add_weight_gradients(const Frame& frame, Range units) {
  for (int64_t unit = std::min<int64_t>(units.end, this->units() - 1) - 1;
       unit >= std::max<int64_t>(1, units.begin); --unit) {
    if (strategy_ == v1::MEMORY_STRATEGY_STANDARD) {
      norm_for_attention(frame, unit - 1);
      norm_for_mlp(frame, unit - 1);
    }
    for (const auto& [linear, x, dy] : products_of(frame, unit - 1)) {
      if (dy) device_.linear_weight_gradient(dy, x, linear.weight.gradient, linear.bias.gradient);
    }
  }
}

void Decoder::embed(const Frame& frame) {
  const Tensor out = frame.kept(kept_.residual.front());
  Tensor positions_once = tp_.rank() == 0 ? positions_.value : Tensor();
  if (positions_once && frame.sequence_length == 0) {
    const Tensor of_each_token = frame.kept(kept_.layers.front().middle);
    device_.embed(frame.scratch(generation_.positions), positions_once, 0, {}, 1, of_each_token);
    positions_once = of_each_token;
  }
  device_.embed(frame.kept(kept_.tokens), tokens_.value.first_rows(vocabulary_.size()), vocabulary_.begin,
                positions_once, frame.sequence_length > 0 ? frame.sequence_length : frame.tokens, out);
  sum_over_shards(out);
}

void Decoder::spill_input(const Frame& frame, size_t index) {
  if (Spill* spill = frame.workspace.spill(); spill != nullptr && frame.has_backward)
    spill->put(frame.kept(kept_.residual[index]), frame.workspace.spilled_at(frame.slot, index));
}

void Decoder::fetch_input(const Frame& frame, size_t index) {
  if (const Spill* spill = frame.workspace.spill())
    spill->get(frame.workspace.spilled_at(frame.slot, index), frame.kept(kept_.residual[index]));
}

// All of a layer's forward pass that its backward pass reads, which is all but the last product.
void Decoder::fill_layer(const Frame& frame, size_t index) {
  const Layer& layer = layers_[index];
  const LayerRegions& at = kept_.layers[index];
  norm_for_attention(frame, index);
  device_.linear(frame.kept(at.attention_normed), layer.qkv.weight.value, layer.qkv.bias.value, {},
                 frame.kept(at.qkv));
  attend(frame, index);
  row_parallel(layer.attention_out, frame.kept(at.attended), frame.kept(kept_.residual[index]),
               frame.kept(at.middle));

  norm_for_mlp(frame, index);
  device_.linear(frame.kept(at.mlp_normed), layer.up.weight.value, layer.up.bias.value, {},
                 frame.kept(at.up));
  activate(frame, index);
}

void Decoder::norm_for_attention(const Frame& frame, size_t index) {
  const LayerRegions& at = kept_.layers[index];
  norm(layers_[index].attention_norm, frame.kept(kept_.residual[index]), frame.kept(at.attention_normed),
       frame.kept(at.attention_norm_stats));
}

void Decoder::norm_for_mlp(const Frame& frame, size_t index) {
  const LayerRegions& at = kept_.layers[index];
  norm(layers_[index].mlp_norm, frame.kept(at.middle), frame.kept(at.mlp_normed),
       frame.kept(at.mlp_norm_stats));
}

void Decoder::activate(const Frame& frame, size_t index) {
  const LayerRegions& at = kept_.layers[index];
  has_gate_ ? device_.swiglu(frame.kept(at.up), frame.kept(at.activated))
            : device_.gelu(frame.kept(at.up), frame.kept(at.activated));
}

// What the memory strategy did not keep.
void Decoder::recompute(const Frame& frame, size_t index) {
  if (strategy_ == v1::MEMORY_STRATEGY_STANDARD) {
    norm_for_attention(frame, index);
    norm_for_mlp(frame, index);
    activate(frame, index);
  } else if (strategy_ != v1::MEMORY_STRATEGY_BASIC) {
    fetch_input(frame, index);
    fill_layer(frame, index);
  }
}

// A product's output has no more use once its gradient is known, unless norms are made again from it.
std::array<Decoder::Product, 4> Decoder::products_of(const Frame& frame, size_t index) const {
  const Layer& layer = layers_[index];
  const LayerRegions& at = kept_.layers[index];
  const auto room = [&](const Region& output, bool feeds_norm) {
    return puts_off_ && (!feeds_norm || strategy_ == v1::MEMORY_STRATEGY_BASIC) ? frame.kept(output)
                                                                                : Tensor();
  };
  // GELU's backward pass also gives the bias's gradient.
  const Affine up = has_gate_ ? layer.up : Affine{.weight = layer.up.weight};
  return {{{layer.down, frame.kept(at.activated), room(kept_.residual[index + 1], true)},
           {up, frame.kept(at.mlp_normed), room(at.up, false)},
           {layer.attention_out, frame.kept(at.attended), room(at.middle, true)},
           {layer.qkv, frame.kept(at.attention_normed), room(at.qkv, false)}}};
}

void Decoder::layer_backward(const Frame& frame, size_t index) {
  const Layer& layer = layers_[index];
  const LayerRegions& at = kept_.layers[index];
  const auto [down, up, attention_out, qkv] = products_of(frame, index);
  const Tensor d_residual = frame.scratch(scratch_.d_residual);
  const Tensor d_normed = frame.scratch(scratch_.d_normed);
  const Tensor d_up = frame.scratch(scratch_.d_up);

  if (has_gate_) {
    linear_backward(down, d_residual, frame.scratch(scratch_.d_activated));
    device_.swiglu_backward(frame.kept(at.up), frame.scratch(scratch_.d_activated), d_up);
  } else {
    linear_backward(down, d_residual, d_up);
    device_.gelu_backward(frame.kept(at.up), d_up, layer.up.bias.gradient);
  }
  linear_backward(up, d_up, d_normed);
  sum_over_shards(d_normed);
  device_.layer_norm_backward(d_normed, frame.kept(at.middle), frame.kept(at.mlp_norm_stats),
                              layer.mlp_norm.weight, layer.mlp_norm.bias.gradient, d_residual, true);

  linear_backward(attention_out, d_residual, frame.scratch(scratch_.d_attended));
  attend_backward(frame, index);
  linear_backward(qkv, frame.scratch(scratch_.d_qkv), d_normed);
  sum_over_shards(d_normed);
  device_.layer_norm_backward(d_normed, frame.kept(kept_.residual[index]),
                              frame.kept(at.attention_norm_stats), layer.attention_norm.weight,
                              layer.attention_norm.bias.gradient, d_residual, true);
}

void Decoder::attend(const Frame& frame, size_t index) {
  const LayerRegions& at = kept_.layers[index];
  const AttentionShape shape = layers_[index].attention_in(frame);
  const Tensor qkv = frame.kept(at.qkv);
  const Tensor positions = frame.sequence_length == 0 ? frame.scratch(generation_.positions) : Tensor();
  norm_heads(frame, index, false);
  if (angles_) device_.rotate(qkv, shape, angles_, positions, false);
  if (!positions) return device_.attention(qkv, shape, frame.kept(at.attended), frame.kept(at.log_sum_exp));
  const KvCache cache{frame.workspace.scratch(generation_.caches[index]), cached_sequences_,
                      frame.scratch(generation_.sequences), positions};
  device_.attend_to_cache(qkv, shape, cache, frame.kept(at.attended));
}

void Decoder::attend_backward(const Frame& frame, size_t index) {
  const LayerRegions& at = kept_.layers[index];
  const AttentionShape shape = layers_[index].attention_in(frame);
  const Tensor d_qkv = frame.scratch(scratch_.d_qkv);
  device_.attention_backward(frame.kept(at.qkv), frame.kept(at.attended), frame.kept(at.log_sum_exp),
                             frame.scratch(scratch_.d_attended), shape, d_qkv);
  if (angles_) device_.rotate(d_qkv, shape, angles_, {}, true);
  norm_heads(frame, index, true);
}

// Copied out of qkv, the queries are a matrix with a row for each head, and so are the keys.
void Decoder::norm_heads(const Frame& frame, size_t index, bool backward) {
  const LayerRegions& at = kept_.layers[index];
  const Tensor whole = backward ? frame.scratch(scratch_.d_qkv) : frame.kept(at.qkv);
  Range cols;
  for (size_t part = 0; part < 2 && layers_[index].head_norms[part].value; ++part) {
    const Weight& gain = layers_[index].head_norms[part];
    const Tensor input = frame.kept(at.head_norms[part].input);
    const int64_t rows = input.elements() / gain.value.cols;
    const Tensor stats = frame.kept(at.head_norms[part].stats).reshaped(rows, 2);
    const auto by_head = [&](const Tensor& by_token) { return by_token.reshaped(rows, gain.value.cols); };
    const auto spare = [&](size_t which) {
      return frame.scratch(scratch_.heads[which])
          .flat({0, input.elements()})
          .reshaped(input.rows, input.cols);
    };
    cols = {cols.end, cols.end + input.cols};
    device_.copy_columns(whole, cols, backward ? spare(1) : input, 0);
    if (backward) {
      device_.layer_norm_backward(by_head(spare(1)), by_head(input), stats, gain, {}, by_head(spare(0)),
                                  false);
    } else {
      norm({.weight = gain}, by_head(input), by_head(spare(0)), stats);
    }
    device_.copy_columns(spare(0), {0, input.cols}, whole, cols.begin);
  }
}

void Decoder::pick(const Frame& frame, Sampling sampling, Tensor tokens) {
  const Frame picks{frame.workspace, frame.slot, tokens.elements()};
  const Tensor last = picks.kept(kept_.layers.back().middle);
  const Tensor normed = picks.scratch(scratch_.final_normed);
  const Tensor logits = frame.workspace.scratch(scratch_.logits).first_rows(tp_.size() * picks.tokens);
  device_.embed(picks.scratch(generation_.last_rows), frame.kept(kept_.residual[layers_.size()]), 0, {}, 1,
                last);
  norm(final_norm_, last, normed, picks.scratch(scratch_.final_norm_stats));
  device_.linear(normed, head_.value, {}, {}, logits.row_range(chunk(logits.rows, picks.tokens, tp_.rank())));
  tp_.all_gather(logits, device_.compute_stream());
  sampling.shards = tp_.size();
  device_.pick_tokens(logits, sampling, picks.scratch(generation_.keys), tokens);
}

void Decoder::head(const Frame& frame, bool want_gradient) {
  const Tensor input = frame.kept(kept_.residual[layers_.size()]);
  const Tensor normed = frame.scratch(scratch_.final_normed);
  const Tensor norm_stats = frame.scratch(scratch_.final_norm_stats);
  const Tensor d_normed = want_gradient ? frame.scratch(scratch_.d_normed) : Tensor();
  const Tensor loss_once = tp_.rank() == 0 ? frame.workspace.totals(kLossSum, 2) : Tensor();

  if (want_gradient) fetch_input(frame, layers_.size());
  norm(final_norm_, input, normed, norm_stats);
  for (int64_t index = 0; index < ceil_div(frame.tokens, scratch_.logits.rows); ++index) {
    const Range rows = chunk(frame.tokens, scratch_.logits.rows, index);
    const Logits logits{frame.workspace.scratch(scratch_.logits).first_rows(rows.size()), vocabulary_,
                        frame.kept(kept_.targets).row_range(rows)};
    device_.linear(normed.row_range(rows), head_.value, {}, {}, logits.values);
    Tensor all_stats;
    if (tp_.size() > 1) {
      all_stats = frame.workspace.scratch(scratch_.logit_stats).first_rows(tp_.size() * rows.size());
      device_.logit_stats(logits, all_stats.row_range(chunk(all_stats.rows, rows.size(), tp_.rank())));
      tp_.all_gather(all_stats, device_.compute_stream());
    }
    device_.cross_entropy(logits, all_stats, want_gradient, loss_once);
    if (want_gradient)
      linear_backward({{.weight = head_}, normed.row_range(rows)}, logits.values, d_normed.row_range(rows));
  }
  if (!want_gradient) return;
  sum_over_shards(d_normed);
  device_.layer_norm_backward(d_normed, input, norm_stats, final_norm_.weight, final_norm_.bias.gradient,
                              frame.scratch(scratch_.d_residual), false);
}

void Decoder::norm(const Affine& norm, Tensor x, Tensor y, Tensor stats) {
  device_.layer_norm(x, norm.weight.value, norm.bias.value, norm_epsilon_, y, stats);
}

// Each rank has a part of the sum. The first also adds the terms that belong in it once.
void Decoder::row_parallel(const Affine& linear, Tensor x, Tensor residual, Tensor y) {
  const bool is_first = tp_.rank() == 0;
  device_.linear(x, linear.weight.value, is_first ? linear.bias.value : Tensor(),
                 is_first ? residual : Tensor(), y);
  sum_over_shards(y);
}

void Decoder::linear_backward(const Product& product, Tensor dy, Tensor dx) {
  const Affine& linear = product.linear;
  product.put_off_dy
      ? device_.copy(dy, product.put_off_dy)
      : device_.linear_weight_gradient(dy, product.x, linear.weight.gradient, linear.bias.gradient);
  device_.linear_input_gradient(dy, linear.weight.value, dx);
}

}  // namespace tlcoord
