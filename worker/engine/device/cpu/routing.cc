// Choosing experts, and moving tokens to and from them.

#include <algorithm>
#include <numeric>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/row_kernels.h"
#include "worker/engine/device/cpu/work.h"
#include "worker/engine/device/routing_order.h"

namespace tlcoord {
namespace {

using cpu::Elements;
using cpu::row;

void route_token(const Routes& routes, int64_t t) {
  const auto experts = static_cast<int>(routes.probabilities.cols);
  const std::span chosen(row<int32_t>(routes.choices, t), routes.choices.cols);
  float* values = row(routes.probabilities, t);

  thread_local std::vector<uint64_t> preferences;
  preferences.resize(experts);
  for (int expert = 0; expert < experts; ++expert)
    preferences[expert] = preference_for(values[expert], expert);
  for (int32_t& choice : chosen) {
    choice = expert_in(std::ranges::max(preferences));
    preferences[choice] = 0;
  }

  const float sum = cpu::exponentiate(values, values[chosen.front()], experts, values);
  float chosen_sum = 0;
  for (const int32_t choice : chosen) chosen_sum += values[choice];
  float* weight = row(routes.weights, t);
  for (const int32_t choice : chosen) *weight++ = values[choice] / (routes.renormalizes ? chosen_sum : sum);
  cpu::scale(values, 1 / sum, experts, values);
}

// Adds the gradient through the weights of token t's experts.
void add_gradient_of_weights(const Routes& routes, const Tensor& weight_gradients, int64_t t,
                             float* d_logits) {
  const int64_t k = routes.choices.cols;
  const auto gradient = [&](int64_t j) { return *row(weight_gradients, row<int32_t>(routes.places, t)[j]); };
  float sum = 0;
  for (int64_t j = 0; j < k; ++j) sum += gradient(j);
  // Renormalised weights are a softmax over the chosen experts alone.
  if (!routes.renormalizes)
    cpu::add_scaled(row(routes.probabilities, t), -sum, routes.probabilities.cols, d_logits);
  for (int64_t j = 0; j < k; ++j)
    d_logits[row<int32_t>(routes.choices, t)[j]] +=
        gradient(j) - (routes.renormalizes ? row(routes.weights, t)[j] * sum : 0);
}

// Adds the gradient of token t's part of the auxiliary loss, and returns that part.
float add_gradient_of_aux_loss(const Routes& routes, const AuxLoss& aux, int64_t t, float* d_logits) {
  const std::span starts(row<const int32_t>(aux.sequence_starts), aux.sequence_starts.rows);
  if (t >= starts.back()) return 0;
  const int64_t experts = routes.probabilities.cols;
  float* counts = row(aux.counts, std::ranges::upper_bound(starts, t) - starts.begin() - 1);
  float* probabilities = row(routes.probabilities, t);
  const float length =
      std::accumulate(counts, counts + experts, 0.0F) / static_cast<float>(routes.choices.cols);
  const float scale = static_cast<float>(experts) / (length * length);
  const float expected_count = cpu::dot_product(probabilities, counts, experts);
  for (int64_t expert = 0; expert < experts; ++expert)
    d_logits[expert] += aux.factor * scale * probabilities[expert] * (counts[expert] - expected_count);
  return scale * expected_count;
}

}  // namespace

void CpuExpertKernels::route(const Routes& routes, Tensor counts) {
  cpu::for_each_row(routes.probabilities, [&](int64_t t) { route_token(routes, t); });

  // A counting sort.
  const std::span choices(row<const int32_t>(routes.choices), routes.choices.elements());
  const std::span totals(row<int32_t>(counts), counts.cols);
  std::ranges::fill(totals, 0);
  for (const int32_t expert : choices) ++totals[expert];
  std::vector<int32_t> next_place(totals.size());
  std::exclusive_scan(totals.begin(), totals.end(), next_place.begin(), 0);
  std::ranges::transform(choices, row<int32_t>(routes.places),
                         [&](int32_t expert) { return next_place[expert]++; });
}

void CpuExpertKernels::dispatch(Tensor x, Tensor places, Tensor weights, Tensor routed) {
  cpu::for_each_row(x, [&](int64_t t) {
    const Elements source(x, t);
    for (int64_t j = 0; j < places.cols; ++j) {
      const float weight = weights ? row(weights, t)[j] : 1;
      cpu::weighted_sum(&source, &weight, 1, {}, x.cols, Elements(routed, row<int32_t>(places, t)[j]));
    }
  });
}

void CpuExpertKernels::combine(Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y) {
  const std::vector<float> ones(places.cols, 1);
  cpu::for_each_row(y, [&](int64_t t) {
    thread_local std::vector<Elements> terms;
    terms.clear();
    for (int64_t j = 0; j < places.cols; ++j) terms.emplace_back(routed, row<int32_t>(places, t)[j]);
    cpu::weighted_sum(terms.data(), weights ? row(weights, t) : ones.data(), places.cols,
                      Elements(residual, t), y.cols, Elements(y, t));
  });
}

void CpuExpertKernels::dot_rows(Tensor a, Tensor b, Tensor dots) {
  cpu::for_each_row(
      a, [&](int64_t r) { *row(dots, r) = cpu::dot_product(Elements(a, r), Elements(b, r), a.cols); });
}

void CpuExpertKernels::count_choices(Tensor choices, Tensor sequence_starts, Tensor counts) {
  std::fill_n(row(counts), counts.elements(), 0.0F);
  for (int64_t sequence = 0; sequence < counts.rows; ++sequence) {
    const int32_t* bounds = row<int32_t>(sequence_starts, sequence);
    for (const int32_t expert : std::span(row<int32_t>(choices, bounds[0]), row<int32_t>(choices, bounds[1])))
      row(counts, sequence)[expert] += 1;
  }
}

void CpuExpertKernels::route_backward(const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                                      Tensor d_logits) {
  std::vector<float> losses(d_logits.rows);
  cpu::for_each_row(d_logits, [&](int64_t t) {
    thread_local std::vector<float> gradient;
    gradient.assign(d_logits.cols, 0);
    add_gradient_of_weights(routes, weight_gradients, t, gradient.data());
    if (aux.counts) losses[t] = add_gradient_of_aux_loss(routes, aux, t, gradient.data());
    cpu::scale(gradient.data(), 1, d_logits.cols, Elements(d_logits, t));
  });
  if (aux.counts) *row<double>(aux.total) += std::accumulate(losses.begin(), losses.end(), 0.0);
}

}  // namespace tlcoord
