#include "worker/engine/model/decoder.h"

#include <cmath>

namespace tlcoord {
namespace {

float attention_scale(const v1::Architecture& model, int64_t layer) {
  const int head_width = model.width() / model.heads();
  const double by_width = model.scale_attention() ? 1 / std::sqrt(head_width) : 1;
  return static_cast<float>(model.scale_attention_by_layer() ? by_width / static_cast<double>(layer + 1)
                                                             : by_width);
}

}  // namespace

Decoder::Decoder(const v1::Plan& plan, int stage, Device& device, Communicator& tp,
                 const Parameters& parameters, const ActivationLayout& regions)
    : device_(device),
      tp_(tp),
      kept_(regions.slot),
      scratch_(regions.scratch),
      sequence_length_(plan.sequence_length()),
      norm_epsilon_(static_cast<float>(plan.architecture().norm_epsilon())) {
  const v1::Architecture& model = plan.architecture();
  const auto affine = [&](const std::string& name) {
    return Affine{parameters.weight(name + ".weight"), parameters.weight(name + ".bias")};
  };
  const auto vocabulary_shard = [&](const char* name) {
    vocabulary_ = parameters.layout().piece(name).box.rows;
    return parameters.weight(name);
  };

  if (stage == 0) {
    tokens_ = vocabulary_shard("tokens.weight");
    positions_ = parameters.weight("positions.weight");
  }
  const Range layers = layers_of(plan.stages(stage));
  for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
    const auto own = [&](const char* name) { return affine(fmt::format("layers.{}.{}", layer, name)); };
    layers_.push_back({own("attention_norm"),
                       own("query"),
                       own("attention_out"),
                       own("mlp_norm"),
                       own("up"),
                       own("down"),
                       {sequence_length_, model.heads() / tp.size(), attention_scale(model, layer)}});
  }
  if (stage == plan.pp() - 1) {
    final_norm_ = affine("final_norm");
    head_ = vocabulary_shard(model.tied_embeddings() ? "tokens.weight" : "head.weight");
  }
}

void Decoder::forward(const Frame& frame, Tensor input, Tensor output) {
  input ? device_.copy(input, frame.kept(kept_.residual.front())) : embed(frame);
  for (size_t index = 0; index < layers_.size(); ++index) layer_forward(frame, index);
  if (output) device_.copy(frame.kept(kept_.residual.back()), output);
}

void Decoder::backward(const Frame& frame, Range units, Tensor d_output, Tensor d_input) {
  const Tensor d_residual = frame.scratch(scratch_.d_residual);
  for (int64_t unit = units.end - 1; unit >= units.begin; --unit) {
    if (unit == this->units() - 1) {
      d_output ? device_.copy(d_output, d_residual) : head(frame, true);
    } else if (unit > 0) {
      layer_backward(frame, unit - 1);
    } else if (d_input) {
      device_.copy(d_residual, d_input);
    } else {
      device_.embed_backward(frame.kept(kept_.tokens), d_residual, vocabulary_.begin, sequence_length_,
                             tokens_.gradient.first_rows(vocabulary_.size()), positions_.gradient);
    }
  }
}

void Decoder::embed(const Frame& frame) {
  const Tensor out = frame.kept(kept_.residual.front());
  const Tensor positions_once = tp_.rank() == 0 ? positions_.value : Tensor();
  device_.embed(frame.kept(kept_.tokens), tokens_.value.first_rows(vocabulary_.size()), vocabulary_.begin,
                positions_once, sequence_length_, out);
  sum_over_shards(out);
}

void Decoder::layer_forward(const Frame& frame, size_t index) {
  const Layer& layer = layers_[index];
  const LayerRegions& at = kept_.layers[index];
  const Tensor input = frame.kept(kept_.residual[index]);
  const Tensor middle = frame.kept(at.middle);

  norm(layer.attention_norm, input, frame.kept(at.attention_normed), frame.kept(at.attention_norm_stats));
  device_.linear(frame.kept(at.attention_normed), layer.qkv.weight.value, layer.qkv.bias.value, {},
                 frame.kept(at.qkv));
  device_.attention(frame.kept(at.qkv), layer.attention, frame.kept(at.attended), frame.kept(at.log_sum_exp));
  row_parallel(layer.attention_out, frame.kept(at.attended), input, middle);

  norm(layer.mlp_norm, middle, frame.kept(at.mlp_normed), frame.kept(at.mlp_norm_stats));
  device_.linear(frame.kept(at.mlp_normed), layer.up.weight.value, layer.up.bias.value, {},
                 frame.kept(at.up));
  device_.gelu(frame.kept(at.up), frame.kept(at.activated));
  row_parallel(layer.down, frame.kept(at.activated), middle, frame.kept(kept_.residual[index + 1]));
}

void Decoder::layer_backward(const Frame& frame, size_t index) {
  const Layer& layer = layers_[index];
  const LayerRegions& at = kept_.layers[index];
  const Tensor d_residual = frame.scratch(scratch_.d_residual);
  const Tensor d_normed = frame.scratch(scratch_.d_normed);
  const Tensor d_up = frame.scratch(scratch_.d_up);
  const Tensor d_attended = frame.scratch(scratch_.d_attended);
  const Tensor d_qkv = frame.scratch(scratch_.d_qkv);

  linear_backward(layer.down, frame.kept(at.activated), d_residual, d_up);
  device_.gelu_backward(frame.kept(at.up), d_up, layer.up.bias.gradient);
  linear_backward({.weight = layer.up.weight}, frame.kept(at.mlp_normed), d_up, d_normed);
  sum_over_shards(d_normed);
  device_.layer_norm_backward(d_normed, frame.kept(at.middle), frame.kept(at.mlp_norm_stats),
                              layer.mlp_norm.weight, layer.mlp_norm.bias.gradient, d_residual, true);

  linear_backward(layer.attention_out, frame.kept(at.attended), d_residual, d_attended);
  device_.attention_backward(frame.kept(at.qkv), frame.kept(at.attended), frame.kept(at.log_sum_exp),
                             d_attended, layer.attention, d_qkv);
  linear_backward(layer.qkv, frame.kept(at.attention_normed), d_qkv, d_normed);
  sum_over_shards(d_normed);
  device_.layer_norm_backward(d_normed, frame.kept(kept_.residual[index]),
                              frame.kept(at.attention_norm_stats), layer.attention_norm.weight,
                              layer.attention_norm.bias.gradient, d_residual, true);
}

void Decoder::head(const Frame& frame, bool want_gradient) {
  const Tensor input = frame.kept(kept_.residual.back());
  const Tensor normed = frame.scratch(scratch_.final_normed);
  const Tensor norm_stats = frame.scratch(scratch_.final_norm_stats);
  const Tensor d_normed = frame.scratch(scratch_.d_normed);
  const Tensor loss_once = tp_.rank() == 0 ? frame.workspace.totals(kLossSum, 2) : Tensor();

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
      linear_backward({.weight = head_}, normed.row_range(rows), logits.values, d_normed.row_range(rows));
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

void Decoder::linear_backward(const Affine& linear, Tensor x, Tensor dy, Tensor dx) {
  device_.linear_weight_gradient(dy, x, linear.weight.gradient, linear.bias.gradient);
  device_.linear_input_gradient(dy, linear.weight.value, dx);
}

}  // namespace tlcoord
