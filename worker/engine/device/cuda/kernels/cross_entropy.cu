// A block to each token. It reads the logits twice, the second time from the cache.

#include <cfloat>

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kPacksAtOnce = 4;

struct LogitStats {
  float largest;
  float sum;
  float target_logit;
};

template <typename T>
struct Shard {
  T* logits;
  int cols;
  int size;
  int first_token;
  const int32_t* targets;

  explicit Shard(const Logits& from)
      : logits(as<T>(from.values)),
        cols(from.values.cols),
        size(from.vocabulary.size()),
        first_token(from.vocabulary.begin),
        targets(as<int32_t>(from.targets)) {}

  __device__ T* row() const { return logits + int64_t{blockIdx.x} * cols; }
  // -1 if it is another shard's, or ignored.
  __device__ int target() const {
    const int index = targets[blockIdx.x] - first_token;
    return index >= 0 && index < size ? index : -1;
  }

  // Calls use(col, logits) for this thread's packs, in which padding is -∞.
  template <int N, typename Use>
  __device__ void for_each_pack(Use use) const {
    const int stride = blockDim.x * N;
    for (int first = threadIdx.x * N; first < cols; first += kPacksAtOnce * stride) {
      Pack<T, N> packs[kPacksAtOnce] = {};
      TL_EACH(p, kPacksAtOnce) {
        if (first + p * stride < cols) packs[p] = fetch<N>(row() + first + p * stride);
      }
      TL_EACH(p, kPacksAtOnce) {
        const int col = first + p * stride;
        if (col >= cols) continue;
        Floats<N> values = widen(packs[p]);
        if (col + N > size) {
          TL_EACH(i, N) values[i] = col + i < size ? values[i] : -INFINITY;
        }
        use(col, values);
      }
    }
  }

  template <int N>
  __device__ LogitStats stats() const {
    const float target_logit = target() >= 0 ? static_cast<float>(row()[target()]) : 0;
    float own_largest = -FLT_MAX;
    float own_sum = 0;
    for_each_pack<N>([&](int /*col*/, const Floats<N>& values) {
      const float before = own_largest;
      TL_EACH(i, N) own_largest = fmaxf(own_largest, values[i]);
      own_sum *= __expf(before - own_largest);
      TL_EACH(i, N) own_sum += __expf(values[i] - own_largest);
    });
    float largest[1] = {own_largest};
    block_reduce(largest, Max());
    float sum[1] = {own_sum * __expf(own_largest - largest[0])};
    block_reduce(sum);
    return {largest[0], sum[0], target_logit};
  }
};

__device__ LogitStats merge_shards(const LogitStats* all_stats, int64_t count) {
  LogitStats merged{-FLT_MAX, 0, 0};
  for (int64_t i = blockIdx.x; i < count; i += gridDim.x)
    merged.largest = fmaxf(merged.largest, all_stats[i].largest);
  for (int64_t i = blockIdx.x; i < count; i += gridDim.x) {
    merged.sum += all_stats[i].sum * expf(all_stats[i].largest - merged.largest);
    merged.target_logit += all_stats[i].target_logit;
  }
  return merged;
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads) logit_stats_kernel(Shard<T> shard, LogitStats* stats) {
  const LogitStats own = shard.template stats<N>();
  if (threadIdx.x == 0) stats[blockIdx.x] = own;
}

template <typename T, int N>
__global__ void __launch_bounds__(kMostThreads)
    cross_entropy_kernel(Shard<T> shard, const LogitStats* all_stats, int64_t stats_count, bool want_gradient,
                         float* losses) {
  const LogitStats all =
      all_stats != nullptr ? merge_shards(all_stats, stats_count) : shard.template stats<N>();
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(all.sum) + (all.largest - all.target_logit);
  if (!want_gradient) return;
  const float scale = shard.targets[blockIdx.x] != kIgnoredTarget ? 1 / all.sum : 0;
  const int target = shard.target();
  shard.template for_each_pack<N>([&](int col, Floats<N> values) {
    TL_EACH(i, N) values[i] = __expf(values[i] - all.largest) * scale;
    if (target >= col && target < col + N) {
      TL_EACH(i, N) values[i] -= col + i == target ? 1 : 0;
    }
    store(values, shard.row() + col);
  });
}

__global__ void __launch_bounds__(kMostThreads)
    add_losses_kernel(const float* losses, const int32_t* targets, int64_t count, double* loss_and_count) {
  double sums[2] = {};
  for (int64_t t = threadIdx.x; t < count; t += blockDim.x) {
    const bool counts = targets[t] != kIgnoredTarget;
    sums[0] += counts ? losses[t] : 0;
    sums[1] += counts ? 1 : 0;
  }
  block_reduce(sums);
  if (threadIdx.x > 0) return;
  TL_EACH(i, 2) loss_and_count[i] += sums[i];
}

int64_t threads_per_row(const Logits& logits, int per_thread) {
  return threads_for(ceil_div(logits.values.cols, per_thread * kPacksAtOnce), kMostThreads);
}

}  // namespace

void logit_stats(Queue queue, Logits logits, Tensor stats) {
  dispatch(logits.values.dtype, {logits.values}, [&]<typename T>(T, auto n) {
    launch(queue, logit_stats_kernel<T, n>, logits.values.rows, threads_per_row(logits, n), Shard<T>(logits),
           as<LogitStats>(stats));
  });
}

void cross_entropy(Queue queue, Logits logits, Tensor all_stats, bool want_gradient, Tensor loss_and_count) {
  const int64_t tokens = logits.values.rows;
  const Tensor losses = queue.take(DType::kFloat32, tokens, 1);
  dispatch(logits.values.dtype, {logits.values}, [&]<typename T>(T, auto n) {
    launch(queue, cross_entropy_kernel<T, n>, tokens, threads_per_row(logits, n), Shard<T>(logits),
           as<LogitStats>(all_stats), all_stats.rows, want_gradient, as(losses));
  });
  if (!loss_and_count) return;
  launch(queue, add_losses_kernel, 1, threads_for(tokens, kMostThreads), as(losses),
         as<int32_t>(logits.targets), tokens, as<double>(loss_and_count));
}

}  // namespace tlcoord::cuda
