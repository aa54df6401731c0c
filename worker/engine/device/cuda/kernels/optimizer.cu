#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

constexpr int64_t kMostBlocks = 1024;

template <int N>
__global__ void squares_kernel(const float* __restrict__ x, int64_t count, double* by_block) {
  double sum[1] = {};
#pragma unroll 4
  for (int64_t at = thread_in_grid() * N; at < count; at += int64_t{gridDim.x} * blockDim.x * N) {
    const Floats<N> values = load<N>(x + at);
    float squares = 0;
    TL_EACH(i, N) squares += values[i] * values[i];
    sum[0] += squares;
  }
  block_reduce(sum);
  if (threadIdx.x == 0) by_block[blockIdx.x] = sum[0];
}

__global__ void add_blocks_kernel(const double* by_block, int count, double* total) {
  double sum[1] = {};
  for (int block = threadIdx.x; block < count; block += blockDim.x) sum[0] += by_block[block];
  block_reduce(sum);
  if (threadIdx.x == 0) *total += sum[0];
}

struct Update {
  AdamWFactors factors;
  float max_gradient_norm;
  const double* token_count;
  const double* gradient_squares;
  float* weight;
  float* gradient;
  float* first_moment;
  float* second_moment;
  Half* working_copy;
  int64_t count;

  __device__ float gradient_scale() const {
    const float tokens = fmaxf(1, static_cast<float>(*token_count));
    const float norm = static_cast<float>(sqrt(*gradient_squares)) / tokens;
    return (max_gradient_norm > 0 ? fminf(1, max_gradient_norm / (norm + 1e-6F)) : 1) / tokens;
  }
};

template <int N>
__global__ void adamw_kernel(Update in) {
  const int64_t at = thread_in_grid() * N;
  if (at >= in.count) return;
  const Floats<N> gradients = load<N>(in.gradient + at);
  Floats<N> weights = load<N>(in.weight + at);
  Floats<N> first = load<N>(in.first_moment + at);
  Floats<N> second = load<N>(in.second_moment + at);
  const AdamWFactors& factors = in.factors;
  const float scale = in.gradient_scale();
  TL_EACH(i, N) {
    const float gradient = gradients[i] * scale;
    first[i] += (gradient - first[i]) * factors.one_minus_beta1;
    second[i] = second[i] * factors.beta2 + gradient * gradient * factors.one_minus_beta2;
    weights[i] =
        weights[i] * factors.decay -
        factors.step_size * first[i] / (sqrtf(second[i]) * factors.inverse_root_correction2 + factors.eps);
  }
  store(weights, in.weight + at);
  store(first, in.first_moment + at);
  store(second, in.second_moment + at);
  store(Floats<N>{}, in.gradient + at);
  if (in.working_copy != nullptr) store(weights, in.working_copy + at);
}

}  // namespace

void add_squares(Queue queue, Tensor x, Tensor total) {
  dispatch(x.dtype, {x}, [&](auto /*element*/, auto n) {
    const int64_t blocks = std::min(kMostBlocks, ceil_div(x.elements(), kBlock * n));
    double* by_block = as<double>(queue.take(DType::kFloat64, blocks, 1));
    launch(queue, squares_kernel<n>, blocks, kBlock, as(x), x.elements(), by_block);
    launch(queue, add_blocks_kernel, 1, kBlock, by_block, blocks, as<double>(total));
  });
}

void adamw(Queue queue, const AdamWState& state, const AdamWStep& step) {
  const Update update{AdamWFactors(step),
                      static_cast<float>(step.max_gradient_norm),
                      as<double>(step.token_count),
                      as<double>(step.gradient_squares),
                      as(state.weight),
                      as(state.gradient),
                      as(state.first_moment),
                      as(state.second_moment),
                      as<Half>(state.working_copy),
                      state.weight.elements()};
  dispatch(DType::kFloat32,
           {state.weight, state.gradient, state.first_moment, state.second_moment, state.working_copy},
           [&](auto /*element*/, auto n) {
             launch(queue, adamw_kernel<n>, ceil_div(update.count, kBlock * n), kBlock, update);
           });
}

}  // namespace tlcoord::cuda
