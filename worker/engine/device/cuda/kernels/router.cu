// Choosing experts, sorting tokens by them, and the gradient of the choice. A warp takes one token.

#include "worker/engine/device/cuda/kernels/common.cuh"
#include "worker/engine/device/routing_order.h"

namespace tlcoord::cuda {
namespace {

// Routes, as a kernel reads them.
struct RouteView {
  explicit RouteView(const Routes& routes)
      : probabilities(as(routes.probabilities)),
        choices(as<int32_t>(routes.choices)),
        weights(as(routes.weights)),
        places(as<int32_t>(routes.places)),
        tokens(routes.choices.rows),
        experts(static_cast<int>(routes.probabilities.cols)),
        k(static_cast<int>(routes.choices.cols)),
        renormalizes(routes.renormalizes) {}

  float* probabilities;
  int32_t* choices;
  float* weights;
  int32_t* places;
  int64_t tokens;
  int experts;
  int k;
  bool renormalizes;
};

struct AuxView {
  const int32_t* starts;
  const float* counts;  // null: there is no auxiliary loss
  int sequences;
  float factor;
  float* losses;  // for each token

  // Null for padding.
  __device__ const float* counts_of(int64_t token, int experts) const {
    if (counts == nullptr || token >= starts[sequences]) return nullptr;
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return counts + int64_t{low} * experts;
  }
};

struct Larger {
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

__global__ void choose_kernel(RouteView routes) {
  const int64_t t = warp_in_grid();
  if (t >= routes.tokens) return;
  float* values = routes.probabilities + t * routes.experts;
  float* weights = routes.weights + t * routes.k;

  float largest = 0;
  float chosen_sum = 0;
  uint64_t last = UINT64_MAX;
  for (int j = 0; j < routes.k; ++j) {
    uint64_t best = 0;
    for (int expert = lane(); expert < routes.experts; expert += kWarp) {
      const uint64_t preference = preference_for(values[expert], expert);
      if (preference < last && preference > best) best = preference;
    }
    last = warp_reduce(best, Larger());
    if (j == 0) largest = logit_in(last);
    const float term = expf(logit_in(last) - largest);
    chosen_sum += term;
    if (lane() == 0) {
      routes.choices[t * routes.k + j] = expert_in(last);
      weights[j] = term;
    }
  }

  float sum = 0;
  for (int expert = lane(); expert < routes.experts; expert += kWarp) sum += expf(values[expert] - largest);
  sum = warp_reduce(sum);
  for (int expert = lane(); expert < routes.experts; expert += kWarp)
    values[expert] = expf(values[expert] - largest) / sum;
  if (lane() > 0) return;
  for (int j = 0; j < routes.k; ++j) weights[j] /= routes.renormalizes ? chosen_sum : sum;
}

// A block places the choices of one expert. Each of its warps has a run of all choices, and reads it twice:
// to count, and to number.
__global__ void sort_kernel(const int32_t* __restrict__ choices, int64_t count, int32_t* places,
                            int32_t* counts) {
  __shared__ int own_by_warp[kWarp];
  const int expert = blockIdx.x;
  const int warp = threadIdx.x / kWarp;

  const int64_t run = (count + blockDim.x - 1) / blockDim.x * kWarp;
  const int64_t begin = warp * run;
  const int64_t end = begin + run < count ? begin + run : count;

  int lower_and_own[2] = {};
  for (int64_t at = begin + lane(); at < end; at += kWarp) {
    lower_and_own[0] += choices[at] < expert ? 1 : 0;
    lower_and_own[1] += choices[at] == expert ? 1 : 0;
  }
  const int own = warp_reduce(lower_and_own[1]);
  if (lane() == 0) own_by_warp[warp] = own;
  block_reduce(lower_and_own);
  if (threadIdx.x == 0) counts[expert] = lower_and_own[1];

  int next = lower_and_own[0];
  for (int earlier = 0; earlier < warp; ++earlier) next += own_by_warp[earlier];
  for (int64_t first = begin; first < end; first += kWarp) {
    const bool is_own = first + lane() < end && choices[first + lane()] == expert;
    const unsigned lanes = warp_reduce(is_own ? 1U << lane() : 0U);
    if (is_own) places[first + lane()] = next + __popc(lanes & ((1U << lane()) - 1));
    next += __popc(lanes);
  }
}

// A warp counts one expert in one sequence.
__global__ void count_kernel(const int32_t* __restrict__ choices, int k, const int32_t* starts,
                             int64_t sequences, int experts, float* counts) {
  const int64_t sequence = warp_in_grid() / experts;
  if (sequence >= sequences) return;
  const int expert = warp_in_grid() % experts;
  int count = 0;
  for (int64_t at = int64_t{starts[sequence]} * k + lane(); at < int64_t{starts[sequence + 1]} * k;
       at += kWarp)
    count += choices[at] == expert ? 1 : 0;
  count = warp_reduce(count);
  if (lane() == 0) counts[warp_in_grid()] = static_cast<float>(count);
}

template <typename T>
__global__ void route_backward_kernel(RouteView routes, const float* weight_gradients, AuxView aux,
                                      T* d_logits) {
  const int64_t t = warp_in_grid();
  if (t >= routes.tokens) return;
  const float* probabilities = routes.probabilities + t * routes.experts;
  const int64_t first = t * routes.k;
  float sum = 0;
  for (int j = 0; j < routes.k; ++j) sum += weight_gradients[routes.places[first + j]];

  const float* counts = aux.counts_of(t, routes.experts);
  float scale = 0;
  float expected_count = 0;
  if (counts != nullptr) {
    float choices = 0;
    for (int expert = lane(); expert < routes.experts; expert += kWarp) {
      choices += counts[expert];
      expected_count += probabilities[expert] * counts[expert];
    }
    const float length = warp_reduce(choices) / routes.k;
    expected_count = warp_reduce(expected_count);
    scale = routes.experts / (length * length);
  }
  if (lane() == 0) aux.losses[t] = scale * expected_count;

  for (int expert = lane(); expert < routes.experts; expert += kWarp) {
    // Renormalised weights are a softmax over the chosen experts alone.
    float gradient = routes.renormalizes ? 0 : -sum * probabilities[expert];
    for (int j = 0; j < routes.k; ++j) {
      if (routes.choices[first + j] != expert) continue;
      gradient += weight_gradients[routes.places[first + j]] -
                  (routes.renormalizes ? routes.weights[first + j] * sum : 0);
    }
    if (counts != nullptr)
      gradient += aux.factor * scale * probabilities[expert] * (counts[expert] - expected_count);
    d_logits[t * routes.experts + expert] = static_cast<T>(gradient);
  }
}

__global__ void add_up_kernel(const float* terms, int64_t count, double* total) {
  double sum[1] = {};
  for (int64_t at = threadIdx.x; at < count; at += blockDim.x) sum[0] += terms[at];
  block_reduce(sum);
  if (threadIdx.x == 0) *total += sum[0];
}

}  // namespace

void route(Queue queue, const Routes& routes, Tensor counts) {
  constexpr int64_t kChoicesPerThread = 8;
  const int64_t count = routes.choices.elements();
  launch(queue, choose_kernel, ceil_div(routes.choices.rows, kWarpsPerBlock), kBlock, RouteView(routes));
  launch(queue, sort_kernel, counts.cols, threads_for(ceil_div(count, kChoicesPerThread), kWarp * kWarp),
         as<int32_t>(routes.choices), count, as<int32_t>(routes.places), as<int32_t>(counts));
}

void count_choices(Queue queue, Tensor choices, Tensor sequence_starts, Tensor counts) {
  launch(queue, count_kernel, ceil_div(counts.elements(), kWarpsPerBlock), kBlock, as<int32_t>(choices),
         choices.cols, as<int32_t>(sequence_starts), counts.rows, counts.cols, as(counts));
}

void route_backward(Queue queue, const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                    Tensor d_logits) {
  const Tensor losses = queue.take(DType::kFloat32, d_logits.rows, 1);
  const AuxView view{as<int32_t>(aux.sequence_starts), as(aux.counts), static_cast<int>(aux.counts.rows),
                     aux.factor, as(losses)};
  dispatch(d_logits.dtype, {}, [&]<typename T>(T, auto /*n*/) {
    launch(queue, route_backward_kernel<T>, ceil_div(d_logits.rows, kWarpsPerBlock), kBlock,
           RouteView(routes), as(weight_gradients), view, as<T>(d_logits));
  });
  if (aux.counts)
    launch(queue, add_up_kernel, 1, threads_for(losses.rows, kBlock), as(losses), losses.rows,
           as<double>(aux.total));
}

}  // namespace tlcoord::cuda
