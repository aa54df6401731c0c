// The kernels that are a parallel loop around row_kernels.h.

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/row_kernels.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

using cpu::Elements;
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

// A norm's gain or bias in fp32, plus `offset`.
std::vector<float> with_offset(const Tensor& vector, float offset) {
  std::vector<float> values(vector ? vector.elements() : 0, offset);
  cpu::add_scaled(Elements(vector), 1, std::ssize(values), values.data());
  return values;
}

cpu::NormRows norm_rows(const Tensor& x, Range rows, const std::vector<float>& gains, const Tensor& bias,
                        const Tensor& stats) {
  return {.x = cpu::rows_in(x.row_range(rows)),
          .rows = rows.size(),
          .width = x.cols,
          .gain = gains.data(),
          .is_centred = static_cast<bool>(bias),
          .stats = row<cpu::NormStats>(stats) + rows.begin};
}

// Sums over a tensor's rows, such as a bias's gradient. Each task sums a run of rows, which its core has in
// its cache from the kernel before, and the runs' sums are added in order. The runs depend only on the row
// count.
class ColumnSums {
 public:
  // Calls task(rows, sums), where `sums` are `width` zeros to add to.
  template <typename Task>
  ColumnSums(int64_t rows, int64_t width, Task task) : stride_(round_up(width, kFloatsInCacheLine)) {
    const int64_t run_rows = std::max(kLeastRows, ceil_div(rows, kMostRuns));
    runs_ = ceil_div(rows, run_rows);
    sums_ = std::make_unique_for_overwrite<float[]>(runs_ * stride_);
    cpu::for_each_index(runs_, [&](int64_t run) {
      std::fill_n(&sums_[run * stride_], width, 0.0F);
      task(chunk(rows, run_rows, run), &sums_[run * stride_]);
    });
  }

  // total += the sums from column `first` on
  void add_to(const Tensor& total, int64_t first = 0) const {
    cpu::for_each_chunk(total.elements(), kColumnsPerTask, [&](Range cols) {
      cpu::add_rows(sums_.get() + first + cols.begin, runs_, stride_, cols.size(), row(total) + cols.begin);
    });
  }

 private:
  static constexpr int64_t kFloatsInCacheLine = 16;
  static constexpr int64_t kLeastRows = 64;
  static constexpr int64_t kMostRuns = 64;
  static constexpr int64_t kColumnsPerTask = 512;

  int64_t stride_;
  int64_t runs_ = 0;
  std::unique_ptr<float[]> sums_;
};

const LogitStats& stats_at(const Tensor& stats, int64_t index) { return row<LogitStats>(stats)[index]; }

// This thread's memory for one row of fp32 values.
float* scratch_row(int64_t size) {
  thread_local std::vector<float> scratch;
  return cpu::aligned_floats(scratch, size);
}

// out = exp(logit - largest), for token t's logits. `out` may be those.
LogitStats exponentiate(const Logits& logits, int64_t t, float* out) {
  const Elements values(logits.values, t);
  const int64_t size = logits.vocabulary.size();
  const int64_t target = local_index(logits.targets, t, logits.vocabulary.begin, size);
  const float target_logit = target >= 0 ? values[target] : 0;
  const float largest = cpu::largest(values, size);
  return {largest, cpu::exponentiate(values, largest, size, out), target_logit};
}

void clear(Elements first, int64_t count) {
  std::fill_n(first.bytes(), count * first.element_bytes(), std::byte{0});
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
      const Elements to(out, t);
      if (index < 0) {
        if (!accumulate) clear(to, out.cols);
        return;
      }
      float* values = scratch_row(out.cols);
      std::copy_n(elements + index * table.cols, out.cols, values);
      const auto write = accumulate ? cpu::add_scaled : cpu::scale;
      write(values, 1, out.cols, to);
    });
  });
}

void CpuModelKernels::embed_backward(Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                                     Tensor d_table) {
  cpu::for_each_column_band(d_out, [&](Range band) {
    for (int64_t t = 0; t < d_out.rows; ++t) {
      const int64_t index = local_index(ids, t, first_id, d_table.rows);
      if (index < 0 || *row<int32_t>(ids, t) == padding_id) continue;
      cpu::add_scaled(Elements(d_out, t) + band.begin, 1, band.size(), row(d_table, index) + band.begin);
    }
  });
}

void CpuModelKernels::norm(Tensor x, Tensor gain, float gain_offset, Tensor bias, float epsilon, Tensor y,
                           Tensor stats) {
  const std::vector<float> gains = with_offset(gain, gain_offset);
  const std::vector<float> biases = with_offset(bias, 0);
  cpu::for_each_row_run(x, [&](Range rows) {
    cpu::normalize(norm_rows(x, rows, gains, bias, stats), bias ? biases.data() : nullptr, epsilon,
                   cpu::rows_in(y.row_range(rows)));
  });
}

void CpuModelKernels::norm_backward(Tensor dy, Tensor x, Tensor stats, Weight gain, float gain_offset,
                                    Weight bias, Tensor dx, bool accumulate) {
  const std::vector<float> gains = with_offset(gain.value, gain_offset);
  const bool has_bias = static_cast<bool>(bias.value);
  const auto backward = [&](Range rows, cpu::NormGradients sums) {
    cpu::normalize_backward(norm_rows(x, rows, gains, bias.value, stats), cpu::rows_in(dy.row_range(rows)),
                            accumulate, cpu::rows_in(dx.row_range(rows)), sums);
  };
  if (!gain.gradient) return cpu::for_each_row_run(x, [&](Range rows) { backward(rows, {}); });
  const ColumnSums sums(x.rows, has_bias ? 2 * x.cols : x.cols, [&](Range rows, float* own) {
    backward(rows, {own, has_bias ? own + x.cols : nullptr});
  });
  sums.add_to(gain.gradient);
  if (has_bias) sums.add_to(bias.gradient, x.cols);
}

void CpuModelKernels::add_rows(Tensor x, Tensor sums) {
  ColumnSums(x.rows, x.cols, [&](Range rows, float* own) {
    cpu::add_rows(Elements(x, rows.begin), rows.size(), x.cols, x.cols, own);
  }).add_to(sums);
}

void CpuModelKernels::gelu(Tensor x, Tensor y) {
  for_each_run(x, [&](int64_t at, int64_t count) { cpu::gelu(Elements(x) + at, count, Elements(y) + at); });
}

void CpuModelKernels::gelu_backward(Tensor x, Tensor dy_then_dx) {
  for_each_run(x, [&](int64_t at, int64_t count) {
    cpu::gelu_backward(Elements(x) + at, count, Elements(dy_then_dx) + at, nullptr);
  });
}

void CpuModelKernels::gelu_and_bias_backward(Tensor x, Tensor dy_then_dx, Tensor d_bias) {
  ColumnSums(x.rows, x.cols, [&](Range rows, float* own) {
    for (int64_t t = rows.begin; t < rows.end; ++t)
      cpu::gelu_backward(Elements(x, t), x.cols, Elements(dy_then_dx, t), own);
  }).add_to(d_bias);
}

void CpuModelKernels::glu(Nonlinearity function, Tensor x, Tensor y) {
  cpu::for_each_row(y, [&](int64_t t) { cpu::glu(function, Elements(x, t), y.cols, Elements(y, t)); });
}

void CpuModelKernels::glu_backward(Nonlinearity function, Tensor x, Tensor dy, Tensor dx) {
  cpu::for_each_row(dy, [&](int64_t t) {
    cpu::glu_backward(function, Elements(x, t), Elements(dy, t), dy.cols, Elements(dx, t));
  });
}

void CpuModelKernels::add(Tensor from, float factor, Tensor to) {
  TL_ASSERT(from.elements() == to.elements());
  for_each_run(to, [&](int64_t at, int64_t count) {
    cpu::add_scaled(Elements(from) + at, factor, count, Elements(to) + at);
  });
}

void CpuModelKernels::gather_heads(Tensor from, Tensor sources, int64_t tokens, Tensor to) {
  const int64_t head_dim = to.elements() / tokens / sources.rows;
  const int64_t from_heads = from.cols / head_dim;
  const int64_t to_heads = to.cols / head_dim;
  const std::vector<float> ones(sources.cols, 1);
  cpu::for_each_row(to, [&](int64_t index) {
    thread_local std::vector<Elements> terms;
    for (int64_t head = 0; head < to_heads; ++head) {
      terms.clear();
      for (const int32_t source :
           std::span(row<int32_t>(sources, index / tokens * to_heads + head), sources.cols)) {
        if (source < 0) continue;
        terms.push_back(Elements(from, source / from_heads * tokens + index % tokens) +
                        source % from_heads * head_dim);
      }
      cpu::weighted_sum(terms.data(), ones.data(), std::ssize(terms), {}, head_dim,
                        Elements(to, index) + head * head_dim);
    }
  });
}

void CpuModelKernels::scale(float factor, Tensor x) {
  for_each_run(
      x, [&](int64_t at, int64_t count) { cpu::scale(Elements(x) + at, factor, count, Elements(x) + at); });
}

void CpuModelKernels::multiply(Tensor factors, Tensor x) {
  TL_ASSERT(factors.elements() == x.elements());
  for_each_run(
      x, [&](int64_t at, int64_t count) { cpu::multiply(Elements(factors) + at, count, Elements(x) + at); });
}

void CpuModelKernels::soft_cap(float cap, Tensor x, Tensor slopes) {
  for_each_run(x, [cap, values = Elements(x), derivatives = Elements(slopes)](int64_t at, int64_t count) {
    for (int64_t i = at; i < at + count; ++i) {
      const float squashed = std::tanh(values[i] / cap);
      values.set(i, cap * squashed);
      if (derivatives) derivatives.set(i, 1 - squashed * squashed);
    }
  });
}

void CpuModelKernels::rope(Tensor qkv, AttentionShape shape, Tensor cos_sin, Tensor positions,
                           bool backward) {
  const int64_t head_dim = shape.head_dim_in(qkv);
  TL_ASSERT(cos_sin.cols <= head_dim);
  cpu::for_each_row(qkv, [&](int64_t t) {
    cpu::rope(row(cos_sin, *row<int32_t>(positions, t)), cos_sin.cols / 2, backward,
              shape.heads + shape.kv_heads(), head_dim, Elements(qkv, t));
  });
}

void CpuModelKernels::logit_stats(Logits logits, Tensor stats) {
  cpu::for_each_row(logits.values, [&](int64_t t) {
    row<LogitStats>(stats)[t] = exponentiate(logits, t, scratch_row(logits.vocabulary.size()));
  });
}

void CpuModelKernels::cross_entropy(Logits logits, Tensor all_stats, bool want_gradient,
                                    Tensor loss_and_count) {
  const int64_t size = logits.vocabulary.size();
  const auto counts = [&](int64_t t) { return *row<int32_t>(logits.targets, t) != kIgnoredTarget; };
  std::vector<double> losses(logits.values.rows);
  cpu::for_each_row(logits.values, [&](int64_t t) {
    const Elements values(logits.values, t);
    float* exponentials = values.is_bf16() ? scratch_row(size) : values.fp32();
    const LogitStats own = exponentiate(logits, t, exponentials);
    const LogitStats all = all_stats ? merge_shards(all_stats, logits.values.rows, t) : own;
    losses[t] = std::log(double{all.sum}) + all.largest - all.target_logit;
    if (!want_gradient) return;
    const float factor = counts(t) ? std::exp(own.largest - all.largest) / all.sum : 0;
    const int64_t target = local_index(logits.targets, t, logits.vocabulary.begin, size);
    const float target_probability = target >= 0 ? factor * exponentials[target] : 0;
    cpu::scale(exponentials, factor, size, values);
    clear(values + size, logits.values.cols - size);
    if (target >= 0) values.set(target, target_probability - 1);
  });
  for (int64_t t = 0; loss_and_count && t < logits.values.rows; ++t) {
    if (!counts(t)) continue;
    row<double>(loss_and_count)[0] += losses[t];
    row<double>(loss_and_count)[1] += 1;
  }
}

}  // namespace tlcoord
