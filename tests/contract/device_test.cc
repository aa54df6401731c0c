// What every Device must compute, against plain loops in double precision. A backward kernel is checked
// against the slope of its reference along a random direction. Sizes come in pairs: multiples of 8 take a
// GPU's vector kernels, and others its scalar ones.

#include <numbers>

#include "tests/contract/device_bench.h"

namespace tlcoord::test {
namespace {

Values reference_norm(const Values& x, const Values& gain, const Values& bias) {
  const size_t width = gain.size();
  Values y(x.size());
  for (size_t at = 0; at < x.size(); at += width) {
    const double mean =
        bias.empty() ? 0 : std::accumulate(&x[at], &x[at] + width, 0.0) / static_cast<double>(width);
    double variance = 0;
    for (size_t c = 0; c < width; ++c) variance += std::pow(x[at + c] - mean, 2) / static_cast<double>(width);
    for (size_t c = 0; c < width; ++c)
      y[at + c] = (x[at + c] - mean) / std::sqrt(variance + 0.01) * gain[c] + (bias.empty() ? 0 : bias[c]);
  }
  return y;
}

Values reference_linear(const Values& x, const Values& weight, const Values& bias) {
  const size_t depth = weight.size() / bias.size();
  Values y;
  for (size_t at = 0; at < x.size(); at += depth) {
    for (size_t out = 0; out < bias.size(); ++out)
      y.push_back(std::inner_product(&x[at], &x[at] + depth, &weight[out * depth], bias[out]));
  }
  return y;
}

double gelu(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

// A row holds `up` and then `gate`.
Values reference_glu(Nonlinearity function, const Values& x, size_t width) {
  Values y;
  for (size_t at = 0; at < x.size(); at += 2 * width) {
    for (size_t i = at; i < at + width; ++i) {
      const double gate = x[i + width];
      y.push_back(x[i] * (function == Nonlinearity::kGelu ? gelu(gate) : gate / (1 + std::exp(-gate))));
    }
  }
  return y;
}

// Of x + bias, with the bias added to every row.
Values reference_gelu(Values x, const Values& bias) {
  for (size_t i = 0; i < x.size(); ++i) x[i] = gelu(x[i] + bias[i % bias.size()]);
  return x;
}

// Turns the shards' logits into their gradient, and returns the summed loss.
double reference_cross_entropy(std::vector<Values>& logits, const std::vector<Logits>& shards,
                               const std::vector<int32_t>& targets) {
  double loss = 0;
  for (size_t t = 0; t < targets.size(); ++t) {
    const auto for_each_logit = [&](const std::function<void(int64_t id, double& logit)>& use) {
      for (size_t i = 0; i < shards.size(); ++i) {
        for (int64_t col = 0; col < shards[i].values.cols; ++col)
          use(col < shards[i].vocabulary.size() ? shards[i].vocabulary.begin + col : -2,
              logits[i][t * shards[i].values.cols + col]);
      }
    };
    double total = 0;
    for_each_logit([&](int64_t id, double& logit) { total += id >= 0 ? std::exp(logit) : 0; });
    for_each_logit([&](int64_t id, double& logit) {
      if (id == targets[t]) loss += std::log(total) - logit;
      logit = id < 0 || targets[t] < 0 ? 0 : std::exp(logit) / total - (id == targets[t] ? 1 : 0);
    });
  }
  return loss;
}

}  // namespace

TEST_CASE("copies keep every byte, in the order of the calls, and round to the nearest bf16", "[device]") {
  Bench b(DType::kBFloat16, 1024);
  std::vector<int32_t> numbers(5'000'001);  // more than a GPU stages at once
  std::iota(numbers.begin(), numbers.end(), 0);
  const Tensor first = b.buffers.make(numbers, 1);
  const Tensor second = b.buffers.make(std::vector<int32_t>(numbers.size()), 1);
  b.device.copy(first, second);
  CHECK((b.buffers.read<int32_t>(second) == numbers));

  const Tensor narrow = b.poisoned(1, 4);
  b.device.copy(b.put32({1 + 0x1p-8, 1 + 0x3p-8, 1 + 0x1.1p-8, -3}, 1), narrow);
  CHECK(b.get(narrow) == Values{1, 1 + 0x1p-6, 1 + 0x1p-7, -3});

  const Tensor wide = b.put(Values(8), 2);
  b.device.copy_columns(b.put({1, 2, 3, 4, 5, 6}, 2), {1, 3}, wide, 2);
  CHECK(b.get(wide) == Values{0, 0, 2, 3, 0, 0, 5, 6});
}

TEST_CASE("linear layers and their gradients", "[device]") {
  using Shape = std::array<int64_t, 3>;
  const Shape shape =
      GENERATE(Shape{1, 1, 1}, Shape{37, 19, 53}, Shape{1100, 40, 150}, Shape{150, 24, 512},
               Shape{9, 1030, 1100}, Shape{1, 576, 131}, Shape{32, 200, 77}, Shape{67, 601, 197},
               Shape{37, 801, 53}, Shape{13, 40, 101}, Shape{37, 1570, 53}, Shape{801, 600, 64});
  on_every_device([&](Bench& b) {
    const auto [rows, in, out] = shape;
    const Tensor x = b.random(rows, in), weight = b.random(out, in), bias = b.random(1, out),
                 residual = b.random(rows, out);
    const Tensor y = b.poisoned(rows, out);
    b.kernels.linear(x, weight, {}, {}, y);
    b.check(y, reference_linear(b.get(x), b.get(weight), Values(out)));
    b.kernels.linear(x, weight, bias, residual, y);
    b.check(y, add_scaled(reference_linear(b.get(x), b.get(weight), b.get(bias)), 1, b.get(residual)));

    const Tensor dy = b.random(rows, out), dx = b.poisoned(rows, in), d_weight = b.random32(out, in),
                 d_bias = b.random32(1, out);
    const Values xs = b.get(x), weights = b.get(weight), biases = b.get(bias),
                 weights_before = b.get(d_weight), biases_before = b.get(d_bias);
    b.kernels.linear_input_gradient(dy, weight, dx);
    b.kernels.linear_weight_gradient(dy, x, d_weight);
    b.kernels.add_rows(dy, d_bias);
    b.check_gradient(
        dx, [&](const Values& v) { return reference_linear(v, weights, biases); }, xs, b.get(dy));
    b.check_gradient(
        d_weight, [&](const Values& v) { return reference_linear(xs, v, biases); }, weights, b.get(dy),
        weights_before);
    b.check_gradient(
        d_bias, [&](const Values& v) { return reference_linear(xs, weights, v); }, biases, b.get(dy),
        biases_before);
  });
}

TEST_CASE("frozen weights of 16 bits are widened as they are read", "[device]") {
  using Shape = std::array<int64_t, 3>;
  const Shape shape = GENERATE(Shape{2, 19, 53}, Shape{9, 64, 600}, Shape{35, 790, 31}, Shape{67, 401, 197},
                               Shape{72, 64, 1040});
  const DType dtype = GENERATE(DType::kBFloat16, DType::kFloat16);
  on_every_device([&](Bench& b) {
    if (b.working != DType::kFloat32) return;
    const auto [rows, in, out] = shape;
    Values weights = b.draw(out * in);
    weights[0] = 0x1p-20;  // subnormal in fp16
    std::vector<BFloat16> bits(weights.begin(), weights.end());
    for (size_t i = 0; i < bits.size(); ++i) {
      const Float16 half(static_cast<float>(weights[i]));
      if (dtype == DType::kFloat16) bits[i].bits = half.bits;
      weights[i] = dtype == DType::kFloat16 ? float{half} : float{bits[i]};
    }
    Tensor weight = b.buffers.make(bits, out);
    weight.dtype = dtype;

    const Tensor x = b.random(rows, in), bias = b.random(1, out), residual = b.random(rows, out),
                 y = b.poisoned(rows, out), dx = b.poisoned(rows, in);
    b.kernels.linear(x, weight, bias, residual, y);
    b.check(y, add_scaled(reference_linear(b.get(x), weights, b.get(bias)), 1, b.get(residual)));
    b.kernels.linear_input_gradient(residual, weight, dx);
    b.check_gradient(
        dx, [&](const Values& v) { return reference_linear(v, weights, Values(shape[2])); }, b.get(x),
        b.get(residual));
    const Tensor first_row = b.poisoned(1, in);
    b.kernels.embed(b.buffers.make(std::vector<int32_t>{7}, 1), weight, 7, first_row, false);
    CHECK(b.get(first_row) == Values(weights.begin(), weights.begin() + in));
  });
}

TEST_CASE("a matmul reads and writes only the columns that it is given", "[device]") {
  const int64_t rank = GENERATE(3, 16);
  const Range own = GENERATE(Range{40, 96}, Range{41, 97});
  on_every_device([&](Bench& b) {
    const int64_t rows = 61, width = 120;
    const Tensor low = b.random(rows, 2 * rank), factor = b.random(own.size(), rank),
                 y = b.random(rows, width), gradient = b.poisoned32(own.size(), rank);
    const Values lows = b.get(low), factors = b.get(factor), before = b.get(y);
    Values sums = before, products(gradient.elements());
    for (int64_t t = 0; t < rows; ++t) {
      for (int64_t i = 0; i < gradient.elements(); ++i) {
        const int64_t at = t * width + own.begin + i / rank;
        sums[at] += lows[(2 * t + 1) * rank + i % rank] * factors[i];
        products[i] += lows[(2 * t + 1) * rank + i % rank] * before[at];
      }
    }
    b.kernels.matmul(MatrixView(y, own).transposed(), {low, {rank, 2 * rank}}, gradient, false);
    b.check(gradient, products);
    b.kernels.matmul({low, {rank, 2 * rank}}, MatrixView(factor).transposed(), {y, own}, true);
    b.check(y, sums);
  });
}

// Sums of small whole numbers are exact in fp32 in any order, and too long for bf16. The shapes are
// large enough that a thread takes several parts of the output, and keeps an operand packed between them.
TEST_CASE("a CPU's matmul rounds its sums once, however deep, tall or wide it is") {
  using Shape = std::array<int64_t, 3>;
  const Shape shape =
      GENERATE(Shape{4400, 400, 3}, Shape{64, 400, 600}, Shape{1100, 801, 3}, Shape{64, 1001, 600});
  const auto [rows, depth, cols] = shape;
  const bool is_transposed = GENERATE(false, true);
  Bench b(GENERATE(DType::kBFloat16, DType::kFloat32), 128 << 10);
  const auto whole_numbers = [&](int64_t count) {
    Values values = b.draw(count, 8);
    for (double& value : values) value = std::round(value);
    return values;
  };
  const Values left = whole_numbers(rows * depth), right = whole_numbers(depth * cols);
  Values sums = whole_numbers(rows * cols);
  const Tensor out = b.put(sums, rows);
  for (int64_t i = 0; i < rows * cols; ++i) {
    for (int64_t k = 0; k < depth; ++k)
      sums[i] +=
          left[is_transposed ? k * rows + i / cols : i / cols * depth + k] * right[k * cols + i % cols];
  }
  const MatrixView a = is_transposed ? MatrixView(b.put(left, depth)).transposed() : b.put(left, rows);
  b.kernels.matmul(a, b.put(right, depth), out, true);
  CHECK((b.get(out) == b.get(b.put(sums, rows))));
}

// Where bf16 values are multiplied in pairs, the last pair of an odd depth must not reach past the operand.
TEST_CASE("a CPU's matmul ignores the NaNs beside its operands") {
  const bool transposes_a = GENERATE(false, true), transposes_b = GENERATE(false, true);
  constexpr int64_t kSide = 45;
  on_every_device([&](Bench& b) {
    Values framed((kSide + 1) * (kSide + 1), NAN);
    for (int64_t r = 0; r < kSide; ++r) std::fill_n(&framed[r * (kSide + 1)], kSide, 1);
    const MatrixView ones{b.put(framed, kSide + 1).row_range({0, kSide}), {0, kSide}};
    const Tensor out = b.poisoned(kSide, kSide);
    b.kernels.matmul(transposes_a ? ones.transposed() : ones, transposes_b ? ones.transposed() : ones, out,
                     false);
    CHECK(b.get(out) == Values(kSide * kSide, kSide));
  });
}

TEST_CASE("a CPU's kernels round to the nearest bf16 with every instruction set, and keep NaN") {
  std::vector<float> values{
      1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1.1p-8F, 3.4e38F, -INFINITY, 0, std::bit_cast<float>(0x7FFFFFFF)};
  while (values.size() < 37) values.push_back(values[values.size() - 7]);  // whole vectors, and a remainder
  on_every_device([&](Bench& b) {
    const Tensor narrow = b.buffers.make(std::vector<BFloat16>(values.size()), 1);
    b.kernels.add(b.buffers.make(values, 1), 1, narrow);
    const std::vector<BFloat16> rounded = b.buffers.read<BFloat16>(narrow);
    for (size_t i = 0; i < values.size(); ++i) CHECK(rounded[i].bits == BFloat16(values[i]).bits);
  });
}

TEST_CASE("layer norm and its gradients", "[device]") {
  const int64_t width = GENERATE(3, 64, 597, 4104);
  on_every_device([&](Bench& b) {
    const int64_t rows = width == 64 ? 150 : 41;  // more rows than one task sums
    const Tensor x = b.random(rows, width), gain = b.random(1, width), bias = b.random(1, width),
                 dy = b.random(rows, width);
    const Tensor y = b.poisoned(rows, width), stats = b.poisoned32(rows, 2), dx = b.poisoned(rows, width);
    const Tensor d_gain = b.put32(Values(width), 1), d_bias = b.put32(Values(width), 1);
    const Values xs = b.get(x), gains = b.get(gain), biases = b.get(bias);
    b.kernels.norm(x, gain, 0, bias, 0.01F, y, stats);
    b.check(y, reference_norm(xs, gains, biases));

    for (const bool accumulate : {false, true})
      b.kernels.norm_backward(dy, x, stats, {gain, d_gain}, 0, {bias, d_bias}, dx, accumulate);
    const Values twice = add_scaled(b.get(dy), 1, b.get(dy));
    b.check_gradient(
        dx, [&](const Values& v) { return reference_norm(v, gains, biases); }, xs, twice);
    b.check_gradient(
        d_gain, [&](const Values& v) { return reference_norm(xs, v, biases); }, gains, twice);
    b.check_gradient(
        d_bias, [&](const Values& v) { return reference_norm(xs, gains, v); }, biases, twice);

    b.kernels.norm_backward(dy, x, stats, {.value = gain}, 0, {.value = bias}, dx, false);  // frozen
    b.check_gradient(
        dx, [&](const Values& v) { return reference_norm(v, gains, biases); }, xs, b.get(dy));
  });
}

TEST_CASE("RMSNorm and its gradients", "[device]") {
  const int64_t width = GENERATE(6, 64, 597, 4104);
  const float offset = GENERATE(0.0F, 1.0F);
  on_every_device([&](Bench& b) {
    const Tensor x = b.random(41, width), gain = b.random(1, width), dy = b.random(41, width);
    const Tensor y = b.poisoned(41, width), stats = b.poisoned32(41, 2), dx = b.poisoned(41, width),
                 d_gain = b.put32(Values(width), 1);
    const Values xs = b.get(x), gains = add_scaled(b.get(gain), offset, Values(width, 1));
    b.kernels.norm(x, gain, offset, {}, 0.01F, y, stats);
    b.check(y, reference_norm(xs, gains, {}));
    b.kernels.norm_backward(dy, x, stats, {gain, d_gain}, offset, {}, dx, false);
    b.check_gradient(
        dx, [&](const Values& v) { return reference_norm(v, gains, {}); }, xs, b.get(dy));
    b.check_gradient(
        d_gain, [&](const Values& v) { return reference_norm(xs, v, {}); }, gains, b.get(dy));
  });
}

TEST_CASE("GELU and its gradients", "[device]") {
  const float deviation = GENERATE(1.0F, 300.0F);
  const int64_t width = GENERATE(99, 520);
  on_every_device([&](Bench& b) {
    const Tensor x = b.random(101, width, deviation), y = b.poisoned(101, width),
                 gradient = b.random(101, width), d_bias = b.random32(1, width);
    const Values xs = b.get(x), dy = b.get(gradient), zeros(width), before = b.get(d_bias);
    b.kernels.gelu(x, y);
    b.check(y, reference_gelu(xs, zeros));
    const Tensor plain = b.put(dy, 101);
    b.kernels.gelu_backward(x, plain);
    b.kernels.gelu_and_bias_backward(x, gradient, d_bias);
    CHECK((b.get(plain) == b.get(gradient)));
    b.check_gradient(
        gradient, [&](const Values& v) { return reference_gelu(v, zeros); }, xs, dy);
    b.check_gradient(
        d_bias, [&](const Values& v) { return reference_gelu(xs, v); }, zeros, dy, before);
  });
}

TEST_CASE("SwiGLU, GeGLU and their gradients", "[device]") {
  const Nonlinearity function = GENERATE(Nonlinearity::kSilu, Nonlinearity::kGelu);
  const float deviation = GENERATE(1.0F, 100.0F);
  const int64_t width = GENERATE(99, 520);
  on_every_device([&](Bench& b) {
    const Tensor x = b.random(41, 2 * width, deviation), y = b.poisoned(41, width), dy = b.random(41, width),
                 dx = b.poisoned(41, 2 * width);
    const auto reference = [&](const Values& v) { return reference_glu(function, v, width); };
    b.kernels.glu(function, x, y);
    b.check(y, reference(b.get(x)));
    b.kernels.glu_backward(function, x, dy, dx);
    b.check_gradient(dx, reference, b.get(x), b.get(dy));
  });
}

TEST_CASE("elementwise kernels, and the soft cap's gradient", "[device]") {
  const int64_t width = GENERATE(99, 520);
  on_every_device([&](Bench& b) {
    const Tensor x = b.random(41, width, 3), other = b.random(41, width);
    Values before = b.get(x);
    b.kernels.add(other, 0.5F, x);
    b.check(x, add_scaled(before, 0.5, b.get(other)));
    before = b.get(x);
    b.kernels.scale(1.5F, x);
    b.check(x, add_scaled(before, 0.5, before));

    const auto capped = [](Values values) {
      for (double& value : values) value = 4 * std::tanh(value / 4);
      return values;
    };
    before = b.get(x);
    const Values dy = b.get(other);
    const Tensor slopes = b.poisoned(41, width), without_slopes = b.put(before, 41);
    b.kernels.soft_cap(4, x, slopes);
    b.kernels.soft_cap(4, without_slopes, {});
    b.check(x, capped(before));
    CHECK((b.get(without_slopes) == b.get(x)));
    b.kernels.multiply(slopes, other);
    b.check_gradient(other, capped, before, dy);
  });
}

TEST_CASE("heads are gathered and summed across the parts of a tensor", "[device]") {
  const int64_t head_dim = GENERATE(3, 16);
  on_every_device([&](Bench& b) {
    // From 3 parts of 2 heads to 2 parts of 2 heads.
    const int64_t tokens = 37;
    const std::vector<int32_t> sources = {5, -1, 0, 3, -1, -1, 2, 2};
    const Tensor from = b.random(3 * tokens, 2 * head_dim), to = b.poisoned(2 * tokens, 2 * head_dim);
    b.kernels.gather_heads(from, b.buffers.make(sources, 4), tokens, to);
    const auto first_of = [&](int64_t head, int64_t t) {
      return ((head / 2 * tokens + t) * 2 + head % 2) * head_dim;
    };
    const Values values = b.get(from);
    Values expected(to.elements());
    for (int64_t term = 0; term < std::ssize(sources); ++term) {
      for (int64_t i = 0; sources[term] >= 0 && i < tokens * head_dim; ++i)
        expected[first_of(term / 2, i / head_dim) + i % head_dim] +=
            values[first_of(sources[term], i / head_dim) + i % head_dim];
    }
    b.check(to, expected);
  });
}

TEST_CASE("embeddings take only this shard's tokens, however often each comes", "[device]") {
  const int64_t width = GENERATE(3, 264);
  const int32_t padding_id = GENERATE(kNoPaddingId, 11);
  on_every_device([&](Bench& b) {
    constexpr int64_t kRows = 1075;
    constexpr Range kShard{10, 40};
    std::vector<int32_t> ids;
    for (const double value : b.draw(kRows, 4)) ids.push_back(static_cast<int32_t>(8 + value * value));
    const Tensor tokens = b.buffers.make(ids, kRows), table = b.random(kShard.size(), width);
    const auto reference = [&](const Values& rows, int32_t left_out) {
      Values out;
      for (int64_t i = 0; i < kRows * width; ++i) {
        const int64_t id = ids[i / width];
        out.push_back(kShard.contains(id) && id != left_out ? rows[(id - kShard.begin) * width + i % width]
                                                            : 0);
      }
      return out;
    };
    const Tensor out = b.poisoned(kRows, width), sums = b.random(kRows, width),
                 d_out = b.random(kRows, width);
    const Tensor d_table = b.random32(kShard.size(), width);
    const Values rows = b.get(table), sums_before = b.get(sums), d_table_before = b.get(d_table);
    b.kernels.embed(tokens, table, kShard.begin, out, false);
    b.check(out, reference(rows, kNoPaddingId));
    b.kernels.embed(tokens, table, kShard.begin, sums, true);
    b.check(sums, add_scaled(sums_before, 1, reference(rows, kNoPaddingId)));
    b.kernels.embed_backward(tokens, d_out, kShard.begin, padding_id, d_table);
    b.check_gradient(
        d_table, [&](const Values& v) { return reference(v, padding_id); }, rows, b.get(d_out),
        d_table_before);
  });
}

TEST_CASE("cross-entropy over a whole or a split vocabulary, with padding", "[device]") {
  const float deviation = GENERATE(1.0F, 100.0F);
  const int64_t padding = GENERATE(0, 61);
  const bool is_split = GENERATE(false, true);
  on_every_device([&](Bench& b) {
    const std::vector<int32_t> ids = {0, 4098, kIgnoredTarget, is_split ? 4099 : 77, is_split ? 4103 : 77};
    const Tensor targets = b.buffers.make(ids, 5), totals = b.buffers.make<double>({1, 1}, 1);
    const Tensor stats = is_split ? b.poisoned32(10, 3) : Tensor();
    std::vector<Logits> shards = {{b.random(5, 4099 + padding, deviation), {0, 4099}, targets}};
    if (is_split) shards.push_back({b.random(5, 5 + padding, deviation), {4099, 4104}, targets});
    std::vector<Values> expected;
    for (const Logits& shard : shards) expected.push_back(b.get(shard.values));
    const double loss = 1 + reference_cross_entropy(expected, shards, ids);

    for (int i = 0; is_split && i < 2; ++i)
      b.kernels.logit_stats(shards[i], stats.row_range(chunk(10, 5, i)));
    for (size_t i = 0; i < shards.size(); ++i) {
      b.kernels.cross_entropy(shards[i], stats, true, i == 0 ? totals : Tensor());
      b.check(shards[i].values, expected[i]);
      if (padding > 0) CHECK(b.get(shards[i].values).back() == 0);
    }
    CHECK_THAT(b.buffers.read<double>(totals)[0], near(loss, 1e-6));
    CHECK(b.buffers.read<double>(totals)[1] == 5);
  });
}

TEST_CASE("the gradient norm and AdamW", "[device]") {
  const double max_norm = GENERATE(0.0, 0.5, 1e6);
  const int64_t count = max_norm == 0 ? 270'003 : 20'000;
  on_every_device([&](Bench& b) {
    Values second = b.draw(count);
    for (double& value : second) value = static_cast<float>(value * value);
    const Tensor weight = b.random32(1, count), gradient = b.random32(1, count), m = b.random32(1, count),
                 v = b.put32(second, 1),
                 copy = b.working == DType::kFloat32 ? Tensor() : b.poisoned(1, count);
    const Tensor squares = b.buffers.make<double>({7}, 1);
    Values weights = b.get(weight), first = b.get(m);
    const Values gradients = b.get(gradient);
    const double total = 7 + dot(gradients, gradients);
    b.device.optimizer_kernels().add_squares(gradient, squares);
    CHECK_THAT(b.buffers.read<double>(squares)[0], near(total, 1e-6));

    b.device.optimizer_kernels().adamw(
        {weight, gradient, m, v, copy},
        {0.1, 0.8, 0.9, 1e-3, 0.2, max_norm, 3, b.buffers.make<double>({4}, 1), squares});
    const double clip = max_norm == 0.5 ? max_norm / (std::sqrt(total) / 4 + 1e-6) : 1;
    for (int64_t i = 0; i < count; ++i) {
      const double g = gradients[i] / 4 * clip;
      first[i] = 0.8 * first[i] + 0.2 * g;
      second[i] = 0.9 * second[i] + 0.1 * g * g;
      weights[i] = weights[i] * (1 - 0.1 * 0.2) -
                   0.1 * first[i] / (1 - 0.512) / (std::sqrt(second[i] / (1 - 0.729)) + 1e-3);
    }
    b.check(m, first);
    b.check(v, second);
    b.check(weight, weights);
    CHECK((b.get(gradient) == Values(count)));
    if (copy) CHECK((b.get(copy) == b.get(b.put(b.get(weight), 1))));
  });
}

}  // namespace tlcoord::test
