// The kernels of a mixture of experts, against plain loops in double precision.

#include <algorithm>
#include <cmath>

#include "tests/contract/device_bench.h"

namespace tlcoord::test {
namespace {

using Ints = std::vector<int32_t>;

Ints zeros(int64_t count) { return Ints(count); }

Values softmax_rows(Values values, int64_t cols) {
  for (auto row = values.begin(); row != values.end(); row += cols) {
    std::transform(row, row + cols, row, [](double logit) { return std::exp(logit); });
    const double sum = std::accumulate(row, row + cols, 0.0);
    std::transform(row, row + cols, row, [&](double term) { return term / sum; });
  }
  return values;
}

Ints best_of_each_row(const Values& logits, int64_t experts, int64_t k) {
  Ints choices;
  for (size_t first = 0; first < logits.size(); first += experts) {
    Ints order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater<>(), [&](int32_t expert) { return logits[first + expert]; });
    choices.insert(choices.end(), order.begin(), order.begin() + k);
  }
  return choices;
}

// A routed pass, and what its definition gives.
struct Routed {
  Routed(Bench& bench, Values drawn, int64_t token_count, int64_t per_token, bool renormalizes)
      : logits(std::move(drawn)),
        tokens(token_count),
        experts(std::ssize(logits) / tokens),
        k(per_token),
        choices(best_of_each_row(logits, experts, k)),
        routes{bench.put32(logits, tokens), bench.buffers.make(zeros(tokens * k), tokens),
               bench.poisoned32(tokens, k), bench.buffers.make(zeros(tokens * k), tokens), renormalizes},
        counts(bench.buffers.make(zeros(experts), 1)) {
    bench.device.expert_kernels().route(routes, counts);
    places = bench.buffers.read<int32_t>(routes.places);
  }

  Values weights_for(const Values& some_logits) const {
    const Values probabilities = softmax_rows(some_logits, experts);
    Values weights;
    for (int64_t at = 0; at < tokens * k; ++at)
      weights.push_back(probabilities[at / k * experts + choices[at]]);
    if (!routes.renormalizes) return weights;
    std::ranges::transform(weights, weights.begin(), [](double weight) { return std::log(weight); });
    return softmax_rows(weights, k);
  }

  Values logits;
  int64_t tokens;
  int64_t experts;
  int64_t k;
  Ints choices;
  Routes routes;
  Tensor counts;
  Ints places;
};

// [rows, n] × the transpose of [cols, n]
Values times_transposed(const Values& a, Range rows, const double* b, int64_t cols, int64_t n) {
  Values product;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (int64_t col = 0; col < cols; ++col)
      product.push_back(std::inner_product(b + col * n, b + (col + 1) * n, &a[row * n], 0.0));
  }
  return product;
}

}  // namespace

TEST_CASE("a router takes the largest logits, the lower expert of equals, and sorts tokens by expert",
          "[device]") {
  const int64_t experts = GENERATE(3, 40);
  const bool renormalizes = experts == 3;
  on_every_device([&](Bench& bench) {
    constexpr int64_t kTokens = 101;
    Values logits = bench.draw(kTokens * experts);
    for (double& logit : logits) logit = std::round(2 * logit) / 2;  // with many ties, and with both zeros
    const Routed routed(bench, logits, kTokens, 3, renormalizes);
    CHECK(bench.buffers.read<int32_t>(routed.routes.choices) == routed.choices);
    bench.check(routed.routes.probabilities, softmax_rows(logits, experts));
    bench.check(routed.routes.weights, routed.weights_for(logits));

    Ints counts(experts);
    Ints places(routed.choices.size());
    int32_t next = 0;
    for (int32_t expert = 0; expert < experts; ++expert) {
      for (size_t at = 0; at < places.size(); ++at) {
        if (routed.choices[at] != expert) continue;
        places[at] = next++;
        ++counts[expert];
      }
    }
    CHECK(routed.places == places);
    CHECK(bench.buffers.read<int32_t>(routed.counts) == counts);
  });
}

TEST_CASE("logits that are not finite still give every token different experts", "[device]") {
  on_every_device([&](Bench& bench) {
    const Routes routes{bench.put32({NAN, NAN, NAN, 1, -NAN, INFINITY}, 2), bench.buffers.make(zeros(6), 2),
                        bench.poisoned32(2, 3), bench.buffers.make(zeros(6), 2)};
    const Tensor counts = bench.buffers.make(zeros(3), 1);
    bench.device.expert_kernels().route(routes, counts);
    CHECK(bench.buffers.read<int32_t>(counts) == Ints{2, 2, 2});
    CHECK(std::isnan(bench.get(routes.weights)[0]));
  });
}

TEST_CASE("tokens go to their routed rows, and come back as a weighted sum", "[device]") {
  const int64_t cols = GENERATE(13, 48);
  on_every_device([&](Bench& bench) {
    ExpertKernels& kernels = bench.device.expert_kernels();
    const Routed routed(bench, bench.draw(9 * 5), 9, 2, false);
    const Values weights = bench.get(routed.routes.weights);
    const Tensor x = bench.random(9, cols);
    const Tensor rows = bench.poisoned(18, cols);
    const Values values = bench.get(x);
    kernels.dispatch(x, routed.routes.places, routed.routes.weights, rows);
    Values expected(rows.elements());
    for (int64_t at = 0; at < rows.elements(); ++at)
      expected[routed.places[at / cols] * cols + at % cols] =
          weights[at / cols] * values[at / cols / 2 * cols + at % cols];
    bench.check(rows, expected);

    kernels.dispatch(x, routed.routes.places, {}, rows);
    const Tensor dots = bench.poisoned32(18, 1);
    kernels.dot_rows(rows, rows, dots);
    Values squares(18);
    for (int64_t at = 0; at < rows.elements(); ++at)
      squares[routed.places[at / cols]] += std::pow(values[at / cols / 2 * cols + at % cols], 2);
    bench.check(dots, squares);

    const Tensor y = bench.poisoned(9, cols);
    kernels.combine(rows, routed.routes.places, {}, {}, y);
    bench.check(y, add_scaled(values, 1, values));
    kernels.combine(rows, routed.routes.places, routed.routes.weights, y, y);
    Values sums = values;
    for (int64_t at = 0; at < y.elements(); ++at)
      sums[at] *= 2 + weights[at / cols * 2] + weights[at / cols * 2 + 1];
    bench.check(y, sums);
  });
}

TEST_CASE("grouped matmuls give each group its expert's weights, whatever its size", "[device]") {
  const int64_t in = GENERATE(11, 24);
  const int64_t out = in == 11 ? 70 : 40;
  const std::vector<ExpertRows> groups = {{0, {0, 1}}, {1, {1, 8}}, {3, {8, 29}}, {4, {29, 99}}};
  on_every_device([&](Bench& bench) {
    ExpertKernels& kernels = bench.device.expert_kernels();
    const auto linear = [&](const Values& x, const Values& weights) {
      Values y;
      for (const auto& [expert, rows] : groups)
        std::ranges::copy(times_transposed(x, rows, &weights[expert * out * in], out, in),
                          std::back_inserter(y));
      return y;
    };
    const Tensor x = bench.random(99, in), weights = bench.random(5 * out, in), dy = bench.random(99, out);
    const Tensor y = bench.poisoned(99, out), dx = bench.poisoned(99, in),
                 d_weights = bench.random32(5 * out, in);
    const Values before = bench.get(d_weights);
    kernels.grouped_linear(x, weights, groups, y);
    kernels.grouped_input_gradient(dy, weights, groups, dx);
    kernels.grouped_weight_gradient(dy, x, groups, d_weights);

    const Values inputs = bench.get(x), matrices = bench.get(weights);
    bench.check(y, linear(inputs, matrices));
    bench.check_gradient(
        dx, [&](const Values& at) { return linear(at, matrices); }, inputs, bench.get(dy));
    bench.check_gradient(
        d_weights, [&](const Values& at) { return linear(inputs, at); }, matrices, bench.get(dy), before);
  });
}

TEST_CASE("the router's gradient is that of its weights and of each sequence's auxiliary loss", "[device]") {
  const bool renormalizes = GENERATE(false, true);
  constexpr int64_t kExperts = 37, kTokens = 20, kChosen = 3;
  constexpr float kFactor = 0.7F;
  const Ints starts = {0, 0, 1, 12, 12, 17};  // two sequences lie on other ranks, and three rows are padding
  on_every_device([&](Bench& bench) {
    ExpertKernels& kernels = bench.device.expert_kernels();
    const Routed routed(bench, bench.draw(kTokens * kExperts), kTokens, kChosen, renormalizes);
    const AuxLoss aux{bench.buffers.make(starts, 6), bench.poisoned32(5, kExperts), kFactor,
                      bench.buffers.make<double>({10}, 1)};
    kernels.count_choices(routed.routes.choices, aux.sequence_starts, aux.counts);
    Values counts(aux.counts.elements());
    const auto sequence_of = [&](int64_t token) {
      return std::ranges::upper_bound(starts, token) - starts.begin() - 1;
    };
    for (int64_t at = 0; at < starts.back() * kChosen; ++at)
      ++counts[sequence_of(at / kChosen) * kExperts + routed.choices[at]];
    CHECK(bench.get(aux.counts) == counts);

    const auto weights_and_loss = [&](const Values& logits) {
      Values results = routed.weights_for(logits);
      const Values probabilities = softmax_rows(logits, kExperts);
      double& loss = results.emplace_back();
      for (int64_t at = 0; at < starts.back() * kExperts; ++at) {
        const int64_t sequence = sequence_of(at / kExperts);
        loss += kExperts * counts[sequence * kExperts + at % kExperts] * probabilities[at] /
                std::pow(starts[sequence + 1] - starts[sequence], 2);
      }
      return results;
    };
    const Values results = weights_and_loss(routed.logits);
    Values d_results = bench.draw(kTokens * kChosen);
    Values products(d_results.size());
    for (size_t at = 0; at < products.size(); ++at) products[routed.places[at]] = results[at] * d_results[at];
    d_results.push_back(kFactor);

    const Tensor d_logits = bench.poisoned(kTokens, kExperts);
    kernels.route_backward(routed.routes, bench.put32(products, kTokens * kChosen), aux, d_logits);
    bench.check_gradient(d_logits, weights_and_loss, routed.logits, d_results);
    CHECK_THAT(bench.buffers.read<double>(aux.total)[0], near(10 + results.back(), 1e-6));
  });
}

}  // namespace tlcoord::test
