// What every Device must compute, against plain loops in double precision. A backward kernel is checked
// against the slope of its reference along a random direction.

#include <hwy/targets.h>

#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace tlcoord::test {
namespace {

using Values = std::vector<double>;

double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Values add_scaled(Values a, double factor, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += factor * b[i];
  return a;
}

// A device under test, with seeded inputs.
class Bench {
 public:
  explicit Bench(Device& under_test) : device(under_test), buffers(under_test) {}

  Values draw(int64_t count, float deviation = 1) {
    Values values(count);
    for (double& value : values) value = std::normal_distribution<float>(0, deviation)(generator_);
    return values;
  }
  Tensor put(const Values& values, int64_t rows) {
    return buffers.make(std::vector<float>(values.begin(), values.end()), rows);
  }
  Tensor random(int64_t rows, int64_t cols, float deviation = 1) {
    return put(draw(rows * cols, deviation), rows);
  }
  Tensor poisoned(int64_t rows, int64_t cols) { return put(Values(rows * cols, NAN), rows); }
  Values get(const Tensor& tensor) const {
    const std::vector<float> values = buffers.read(tensor);
    return {values.begin(), values.end()};
  }

  void check(const Tensor& actual, const Values& expected) const {
    const Values error = add_scaled(get(actual), -1, expected);
    CHECK(std::sqrt(dot(error, error)) <= kTolerance * std::sqrt(dot(expected, expected)));
  }

  // `gradient` should be that of dot(function(x), d_out).
  void check_gradient(const Values& gradient, const std::function<Values(const Values&)>& function,
                      const Values& x, const Values& d_out) {
    constexpr double kStep = 1e-5;
    const Values direction = draw(std::ssize(x));
    const double slope = dot(add_scaled(function(add_scaled(x, kStep, direction)), -1,
                                        function(add_scaled(x, -kStep, direction))),
                             d_out) /
                         (2 * kStep);
    CHECK(std::abs(dot(gradient, direction) - slope) <=
          4 * kTolerance * std::sqrt(dot(gradient, gradient)) + 1e-9);
  }

  Device& device;
  Buffers buffers;

 private:
  static constexpr double kTolerance = 2e-6;  // of the norm; about 16 units in the last place
  std::mt19937 generator_{1};
};

void on_every_device(const std::function<void(Bench&)>& test) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO("CPU with " << hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    CpuDevice device(3);
    Bench bench(device);
    test(bench);
  }
  hwy::SetSupportedTargetsForTest(0);
}

Values reference_norm(const Values& x, const Values& gain, const Values& bias) {
  const size_t width = gain.size();
  Values y(x.size());
  for (size_t at = 0; at < x.size(); at += width) {
    const double mean = std::accumulate(&x[at], &x[at] + width, 0.0) / static_cast<double>(width);
    double variance = 0;
    for (size_t c = 0; c < width; ++c) variance += std::pow(x[at + c] - mean, 2) / static_cast<double>(width);
    for (size_t c = 0; c < width; ++c)
      y[at + c] = (x[at + c] - mean) / std::sqrt(variance + 0.01) * gain[c] + bias[c];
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

Values reference_attention(const Values& qkv, AttentionShape shape, int64_t head_width) {
  const int64_t width = shape.heads * head_width;
  Values out(qkv.size() / 3);
  for (int64_t t = 0; t < std::ssize(out) / width; ++t) {
    for (int64_t at = 0; at < width; at += head_width) {
      const double* query = &qkv[3 * t * width + at];
      double total = 0;
      for (int64_t s = t - t % shape.sequence_length; s <= t; ++s) {
        const double* key = &qkv[(3 * s + 1) * width + at];
        const double weight = std::exp(shape.scale * std::inner_product(query, query + head_width, key, 0.0));
        total += weight;
        for (int64_t c = 0; c < head_width; ++c) out[t * width + at + c] += weight * key[width + c];
      }
      for (int64_t c = 0; c < head_width; ++c) out[t * width + at + c] /= total;
    }
  }
  return out;
}

}  // namespace

TEST_CASE("linear layers and their gradients") {
  using Shape = std::array<int64_t, 3>;
  const Shape shape = GENERATE(Shape{1, 1, 1}, Shape{37, 19, 53}, Shape{1100, 40, 150}, Shape{150, 20, 512},
                               Shape{9, 1030, 1100});
  on_every_device([&](Bench& b) {
    const auto [rows, in, out] = shape;
    const Tensor x = b.random(rows, in), weight = b.random(out, in), bias = b.random(1, out),
                 residual = b.random(rows, out);
    const Tensor y = b.poisoned(rows, out);
    b.device.linear(x, weight, {}, {}, y);
    b.check(y, reference_linear(b.get(x), b.get(weight), Values(out)));
    b.device.linear(x, weight, bias, residual, y);
    b.check(y, add_scaled(reference_linear(b.get(x), b.get(weight), b.get(bias)), 1, b.get(residual)));

    const Tensor dy = b.random(rows, out), dx = b.poisoned(rows, in), d_weight = b.random(out, in),
                 d_bias = b.random(1, out);
    const Values xs = b.get(x), weights = b.get(weight), biases = b.get(bias),
                 weights_before = b.get(d_weight), biases_before = b.get(d_bias);
    b.device.linear_input_gradient(dy, weight, dx);
    b.device.linear_weight_gradient(dy, x, d_weight, d_bias);
    b.check_gradient(
        b.get(dx), [&](const Values& v) { return reference_linear(v, weights, biases); }, xs, b.get(dy));
    b.check_gradient(
        add_scaled(b.get(d_weight), -1, weights_before),
        [&](const Values& v) { return reference_linear(xs, v, biases); }, weights, b.get(dy));
    b.check_gradient(
        add_scaled(b.get(d_bias), -1, biases_before),
        [&](const Values& v) { return reference_linear(xs, weights, v); }, biases, b.get(dy));
  });
}

TEST_CASE("layer norm and its gradients") {
  const int64_t width = GENERATE(3, 64, 597);
  on_every_device([&](Bench& b) {
    const int64_t rows = 41;
    const Tensor x = b.random(rows, width), gain = b.random(1, width), bias = b.random(1, width),
                 dy = b.random(rows, width);
    const Tensor y = b.poisoned(rows, width), stats = b.poisoned(rows, 2), dx = b.poisoned(rows, width);
    const Tensor d_gain = b.put(Values(width), 1), d_bias = b.put(Values(width), 1);
    const Values xs = b.get(x), gains = b.get(gain), biases = b.get(bias);
    b.device.layer_norm(x, gain, bias, 0.01F, y, stats);
    b.check(y, reference_norm(xs, gains, biases));

    for (const bool accumulate : {false, true})
      b.device.layer_norm_backward(dy, x, stats, {gain, d_gain}, d_bias, dx, accumulate);
    const Values twice = add_scaled(b.get(dy), 1, b.get(dy));
    b.check_gradient(
        b.get(dx), [&](const Values& v) { return reference_norm(v, gains, biases); }, xs, twice);
    b.check_gradient(
        b.get(d_gain), [&](const Values& v) { return reference_norm(xs, v, biases); }, gains, twice);
    b.check_gradient(
        b.get(d_bias), [&](const Values& v) { return reference_norm(xs, gains, v); }, biases, twice);
  });
}

TEST_CASE("GELU and its gradient") {
  const float deviation = GENERATE(1.0F, 300.0F);
  on_every_device([&](Bench& b) {
    const auto reference = [](Values x) {
      for (double& v : x)
        v *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))) / 2;
      return x;
    };
    const Tensor x = b.random(101, 99, deviation), y = b.poisoned(101, 99), gradient = b.random(101, 99);
    const Values dy = b.get(gradient);
    b.device.gelu(x, y);
    b.check(y, reference(b.get(x)));
    b.device.gelu_backward(x, gradient);
    b.check_gradient(b.get(gradient), reference, b.get(x), dy);
  });
}

TEST_CASE("causal attention and its gradient") {
  const int64_t length = GENERATE(1, 32, 75);
  const int64_t head_width = GENERATE(3, 32, 40);
  on_every_device([&](Bench& b) {
    const AttentionShape shape{length, 3, 0.2F};
    const int64_t rows = 2 * length, width = 3 * head_width;
    const Tensor qkv = b.random(rows, 3 * width), d_out = b.random(rows, width);
    const Tensor out = b.poisoned(rows, width), log_sum_exp = b.poisoned(rows, 3),
                 d_qkv = b.poisoned(rows, 3 * width);
    const auto reference = [&](const Values& v) { return reference_attention(v, shape, head_width); };
    b.device.attention(qkv, shape, out, log_sum_exp);
    b.check(out, reference(b.get(qkv)));
    b.device.attention_backward(qkv, out, log_sum_exp, d_out, shape, d_qkv);
    b.check_gradient(b.get(d_qkv), reference, b.get(qkv), b.get(d_out));
  });
}

TEST_CASE("embeddings take only this shard's tokens") {
  on_every_device([&](Bench& b) {
    const Tensor tokens = b.buffers.make<int32_t>({9, 10, 11, 12, 10, 10}, 6);
    const Tensor table = b.put({1, 2}, 2), positions = b.put({10, 20, 30, 40}, 4), out = b.poisoned(6, 1);
    b.device.embed(tokens, table, 10, positions, 3, out);
    CHECK(b.get(out) == Values{10, 21, 32, 10, 21, 31});
    b.device.embed_backward(tokens, b.put({100, 200, 300, 400, 500, 600}, 6), 10, 3, table, positions);
    CHECK(b.get(table) == Values{1301, 302});
    CHECK(b.get(positions) == Values{510, 720, 930, 40});
  });
}

TEST_CASE("cross-entropy over a split vocabulary") {
  const float deviation = GENERATE(1.0F, 100.0F);
  on_every_device([&](Bench& b) {
    const std::vector<int32_t> ids = {0, 4098, kIgnoredTarget, 4099, 4103};
    const std::array<Range, 2> shards = {{{0, 4099}, {4099, 4104}}};
    const Tensor targets = b.buffers.make(ids, 5), stats = b.poisoned(10, 3),
                 totals = b.buffers.make<double>({1, 1}, 1);
    const std::array logits = {b.random(5, shards[0].size(), deviation),
                               b.random(5, shards[1].size(), deviation)};
    std::array expected = {b.get(logits[0]), b.get(logits[1])};
    double loss = 1;
    for (int64_t t = 0; t < 5; ++t) {
      const auto at = [&](int64_t id) -> double& {
        const int shard = shards[0].contains(id) ? 0 : 1;
        return expected[shard][t * shards[shard].size() + id - shards[shard].begin];
      };
      double total = 0;
      for (int64_t id = 0; id < 4104; ++id) total += std::exp(at(id));
      if (ids[t] >= 0) loss += std::log(total) - at(ids[t]);
      for (int64_t id = 0; id < 4104; ++id)
        at(id) = ids[t] < 0 ? 0 : std::exp(at(id)) / total - (id == ids[t] ? 1 : 0);
    }
    for (const int shard : {0, 1})
      b.device.cross_entropy_begin(logits[shard], targets, shards[shard].begin,
                                   stats.row_range(chunk(10, 5, shard)));
    for (const int shard : {0, 1}) {
      b.device.cross_entropy_finish(logits[shard], targets, shards[shard].begin, stats, shard, true,
                                    shard == 0 ? totals : Tensor());
      b.check(logits[shard], expected[shard]);
    }
    CHECK_THAT(b.buffers.read<double>(totals)[0], near(loss, 1e-6));
    CHECK(b.buffers.read<double>(totals)[1] == 5);
  });
}

TEST_CASE("the gradient norm and AdamW") {
  const double max_norm = GENERATE(0.0, 0.5, 1e6);
  on_every_device([&](Bench& b) {
    const int64_t count = 20'003;
    Values second = b.draw(count);
    for (double& value : second) value = static_cast<float>(value * value);
    const Tensor weight = b.random(1, count), gradient = b.random(1, count), m = b.random(1, count),
                 v = b.put(second, 1);
    const Tensor squares = b.buffers.make<double>({0}, 1);
    Values weights = b.get(weight), first = b.get(m);
    const Values gradients = b.get(gradient);
    b.device.add_squares(gradient, squares);
    CHECK_THAT(b.buffers.read<double>(squares)[0], near(dot(gradients, gradients), 1e-6));

    b.device.adamw({weight, gradient}, m, v,
                   {0.1, 0.8, 0.9, 1e-3, 0.2, max_norm, 3, b.buffers.make<double>({4}, 1), squares});
    const double clip = max_norm == 0.5 ? max_norm / (std::sqrt(dot(gradients, gradients)) / 4 + 1e-6) : 1;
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
  });
}

}  // namespace tlcoord::test
