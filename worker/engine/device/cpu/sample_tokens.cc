#include <functional>
#include <numeric>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/row_kernels.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

// The least logit that top_k and top_p leave.
float least_allowed(const std::vector<float>& logits, float largest, const Sampling& sampling) {
  const bool has_top_k = sampling.top_k > 0 && sampling.top_k < sampling.vocabulary;
  if (!has_top_k && sampling.top_p >= 1) return -INFINITY;
  std::vector<float> kept = logits;
  float least = -INFINITY;
  if (has_top_k) {
    std::nth_element(kept.begin(), kept.begin() + sampling.top_k - 1, kept.end(), std::greater());
    least = kept[sampling.top_k - 1];
    std::erase_if(kept, [&](float logit) { return logit < least; });
  }
  if (sampling.top_p >= 1) return least;

  const auto weight = [&](float logit) { return std::exp((logit - largest) / sampling.temperature); };
  const auto add = [&](double sum, float logit) { return sum + weight(logit); };
  double wanted = sampling.top_p * std::accumulate(kept.begin(), kept.end(), 0.0, add);
  // Halves the candidates for the limit, which takes linear time where sorting would not.
  auto first = kept.begin();
  for (auto last = kept.end(); last - first > 1;) {
    const auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater());
    if (const double above = std::accumulate(first, middle, 0.0, add); above >= wanted) {
      last = middle;
    } else {
      wanted -= above;
      first = middle;
    }
  }
  return *first;
}

int32_t pick(std::vector<float>& logits, const Sampling& sampling, uint64_t key) {
  if (!std::isfinite(cpu::dot_product(logits.data(), logits.data(), sampling.vocabulary))) return kNoToken;
  const float largest = cpu::largest(logits.data(), sampling.vocabulary);
  if (sampling.temperature == 0)
    return static_cast<int32_t>(std::find(logits.begin(), logits.end(), largest) - logits.begin());
  const float least = least_allowed(logits, largest, sampling);
  float best_score = -INFINITY;
  int32_t best = kNoToken;
  for (int32_t token = 0; token < sampling.vocabulary; ++token) {
    if (logits[token] < least) continue;
    const float score = (logits[token] - largest) / sampling.temperature + gumbel_noise(key, token);
    if (score <= best_score) continue;
    best_score = score;
    best = token;
  }
  return best;
}

}  // namespace

void CpuModelKernels::sample_tokens(Tensor logits, const Sampling& sampling, Tensor seeds, Tensor tokens) {
  const int64_t shard_size = ceil_div(sampling.vocabulary, sampling.shards);
  cpu::for_each_chunk(seeds.rows, 1, [&](Range one) {
    thread_local std::vector<float> whole;
    whole.resize(sampling.vocabulary);
    for (int64_t shard = 0; shard < sampling.shards; ++shard) {
      const Range part = chunk(sampling.vocabulary, shard_size, shard);
      cpu::scale(cpu::Elements(logits, shard * seeds.rows + one.begin), 1, part.size(), &whole[part.begin]);
    }
    cpu::row<int32_t>(tokens)[one.begin] = pick(whole, sampling, cpu::row<uint64_t>(seeds)[one.begin]);
  });
}

}  // namespace tlcoord
