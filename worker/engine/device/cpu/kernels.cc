// The kernels that are a parallel loop around row_kernels.h.

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/row_kernels.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

using cpu::row;

struct LogitStats {
  float largest;
  float sum;
  float target_logit;
};

// The row or column of this shard that token `t` names, or -1.
int64_t local_index(const Tensor& tokens, int64_t t, int64_t first_token, int64_t shard_size) {
  const int64_t index = *row<int32_t>(tokens, t) - first_token;
  return index >= 0 && index < shard_size ? index : -1;
}

// Calls task(first element, count) on runs of the tensor's elements, in parallel.
template <typename Task>
void for_each_run(const Tensor& tensor, Task task) {
  cpu::for_each_chunk(tensor.elements(), cpu::kElementsPerTask,
                      [&](Range run) { task(run.begin, run.size()); });
}

std::vector<float> with_offset(const Tensor& gain, float offset) {
  std::vector<float> gains(row(gain), row(gain) + gain.elements());
  for (float& each : gains) each += offset;
  return gains;
}

const LogitStats& stats_at(const Tensor& stats, int64_t index) { return row<LogitStats>(stats)[index]; }

// Turns `values`, which hold token t's logits, into exp(logit - largest).
LogitStats exponentiate(const Logits& logits, int64_t t, float* values) {
  const int64_t size = logits.vocabulary.size();
  const int64_t target = local_index(logits.targets, t, logits.vocabulary.begin, size);
  const float target_logit = target >= 0 ? values[target] : 0;
  const float largest = cpu::largest(values, size);
  return {largest, cpu::exponentiate(largest, size, values), target_logit};
}

// Token t's stats over the whole vocabulary.
LogitStats merge_shards(const Tensor& all_stats, int64_t tokens, int64_t t) {
  LogitStats merged{stats_at(all_stats, t).largest, 0, 0};
  for (int64_t i = t; i < all_stats.rows; i += tokens)
    merged.largest = std::max(merged.largest, stats_at(all_stats, i).largest);
  for (int64_t i = t; i < all_stats.rows; i += tokens) {
    const LogitStats& shard = stats_at(all_stats, i);
    merged.sum += shard.sum * std::exp(shard.largest - merged.largest);
    merged.target_logit += shard.target_logit;
  }
  return merged;
}

}  // namespace

void CpuModelKernels::embed(Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) {
  cpu::with_elements(table, [&](const auto* elements) {
    cpu::for_each_row(out, [&](int64_t t) {
      const int64_t index = local_index(ids, t, first_id, table.rows);
      float* to = row(out, t);
      if (index < 0) {
        if (!accumulate) std::fill_n(to, out.cols, 0.0F);
      } else if (accumulate) {
        std::transform(to, to + out.cols, elements + index * table.cols, to, std::plus<float>());
      } else {
        std::copy_n(elements + index * table.cols, out.cols, to);
      }
    });
  });
}

void CpuModelKernels::embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                                     Tensor d_table) {
  cpu::for_each_column_band(d_out, [&](Range band) {
    for (int64_t t = 0; t < d_out.rows; ++t) {
      const int64_t index = local_index(ids, t, first_id, d_table.rows);
      if (index < 0 || *row<int32_t>(ids, t) == padding_id) continue;
      float* sums = row(d_table, index) + band.begin;
      cpu::add(sums, row(d_out, t) + band.begin, band.size(), sums);
    }
  });
}

void CpuModelKernels::norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
                           Tensor stats) {
  const std::vector<float> gains = with_offset(gain, gain_offset);
  cpu::for_each_row(x, [&](int64_t t) {
    row<cpu::NormStats>(stats)[t] =
        cpu::normalize(row(x, t), gains.data(), row(bias), epsilon, x.cols, row(y, t));
  });
}

void CpuModelKernels::norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                                    Weight bias, Tensor dx, bool accumulate) {
  const std::vector<float> gains = with_offset(gain.value, gain_offset);
  const auto* row_stats = row<cpu::NormStats>(stats);
  cpu::for_each_row(x, [&](int64_t t) {
    cpu::normalize_backward(row(dy, t), row(x, t), gains.data(), row_stats[t], static_cast<bool>(bias.value),
                            accumulate, x.cols, row(dx, t));
  });
  if (!gain.gradient) return;
  cpu::for_each_column_band(x, [&](Range band) {
    const int64_t at = band.begin;
    cpu::add_gain_gradient(row(dy) + at, row(x) + at, row_stats, x.rows, x.cols, band.size(),
                           row(gain.gradient) + at);
    if (bias.value) cpu::add_rows(row(dy) + at, x.rows, x.cols, band.size(), row(bias.gradient) + at);
  });
}

void CpuModelKernels::gelu(Tensor x, Tensor y) {
  for_each_run(x, [&](int64_t at, int64_t count) { cpu::gelu(row(x) + at, count, row(y) + at); });
}

void CpuModelKernels::gelu_backward(Tensor x, Tensor dy_then_dx) {
  for_each_run(
      x, [&](int64_t at, int64_t count) { cpu::gelu_backward(row(x) + at, count, row(dy_then_dx) + at); });
}

void CpuModelKernels::glu(Nonlinearity function, Tensor x, Tensor y) {
  cpu::for_each_row(y, [&](int64_t t) { cpu::glu(function, row(x, t), y.cols, row(y, t)); });
}

void CpuModelKernels::glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) {
  cpu::for_each_row(
      dy, [&](int64_t t) { cpu::glu_backward(function, row(x, t), row(dy, t), dy.cols, row(dx, t)); });
}

void CpuModelKernels::add(Tensor from, float factor, Tensor to) {
  TL_ASSERT(from.elements() == to.elements());
  for_each_run(
      to, [&](int64_t at, int64_t count) { cpu::add_scaled(row(from) + at, factor, count, row(to) + at); });
}

void CpuModelKernels::gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) {
  const int64_t head_dim = to.elements() / tokens / sources.rows;
  const int64_t from_heads = from.cols / head_dim;
  const int64_t to_heads = to.cols / head_dim;
  cpu::for_each_row(to, [&](int64_t index) {
    for (int64_t head = 0; head < to_heads; ++head) {
      float* sum = row(to, index) + head * head_dim;
      std::fill_n(sum, head_dim, 0.0F);
      for (const int32_t source :
           std::span(row<int32_t>(sources, index / tokens * to_heads + head), sources.cols)) {
        if (source < 0) continue;
        const float* term =
            row(from, source / from_heads * tokens + index % tokens) + source % from_heads * head_dim;
        std::transform(sum, sum + head_dim, term, sum, std::plus());
      }
    }
  });
}

void CpuModelKernels::scale(float factor, Tensor x) {
  for_each_run(x, [&](int64_t at, int64_t count) { cpu::scale(factor, count, row(x) + at); });
}

void CpuModelKernels::multiply(Tensor factors, Tensor x) {
  TL_ASSERT(factors.elements() == x.elements());
  for_each_run(x, [&](int64_t at, int64_t count) {
    std::transform(row(x) + at, row(x) + at + count, row(factors) + at, row(x) + at, std::multiplies());
  });
}

void CpuModelKernels::soft_cap(float cap, Tensor x, Tensor slopes) {
  for_each_run(x, [&, values = row(x)](int64_t at, int64_t count) {
    for (int64_t i = at; i < at + count; ++i) {
      const float squashed = std::tanh(values[i] / cap);
      values[i] = cap * squashed;
      if (slopes) row(slopes)[i] = 1 - squashed * squashed;
    }
  });
}

void CpuModelKernels::rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions,
                           bool backward) {
  const int64_t head_dim = shape.head_dim_in(qkv);
  TL_ASSERT(cos_sin.cols <= head_dim);
  cpu::for_each_row(qkv, [&](int64_t t) {
    cpu::rope(row(cos_sin, *row<int32_t>(positions, t)), cos_sin.cols / 2, backward,
              shape.heads + shape.kv_heads(), head_dim, row(qkv, t));
  });
}

void CpuModelKernels::logit_stats(Logits logits, Tensor stats) {
  cpu::for_each_row(logits.values, [&](int64_t t) {
    thread_local std::vector<float> copy;
    copy.assign(row(logits.values, t), row(logits.values, t) + logits.vocabulary.size());
    row<LogitStats>(stats)[t] = exponentiate(logits, t, copy.data());
  });
}

void CpuModelKernels::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient,
                                    Tensor loss_and_count) {
  const int64_t size = logits.vocabulary.size();
  const auto counts = [&](int64_t t) { return *row<int32_t>(logits.targets, t) != kIgnoredTarget; };
  std::vector<double> losses(logits.values.rows);
  cpu::for_each_row(logits.values, [&](int64_t t) {
    float* values = row(logits.values, t);
    const LogitStats own = exponentiate(logits, t, values);
    const LogitStats all = all_stats ? merge_shards(all_stats, logits.values.rows, t) : own;
    losses[t] = std::log(double{all.sum}) + all.largest - all.target_logit;
    if (!want_gradient) return;
    cpu::scale(counts(t) ? std::exp(own.largest - all.largest) / all.sum : 0, size, values);
    std::fill(values + size, values + logits.values.cols, 0.0F);
    if (const int64_t target = local_index(logits.targets, t, logits.vocabulary.begin, size); target >= 0)
      values[target] -= 1;
  });
  for (int64_t t = 0; loss_and_count && t < logits.values.rows; ++t) {
    if (!counts(t)) continue;
    row<double>(loss_and_count)[0] += losses[t];
    row<double>(loss_and_count)[1] += 1;
  }
}

}  // namespace tlcoord
