// Moves attention heads between the layouts of context parallelism.

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

struct HeadShapes {
  int64_t tokens;
  int64_t head_dim;
  int64_t from_cols;
  int64_t to_cols;
  int64_t terms;
  int64_t count;  // of the elements to write
};

template <typename T, int N>
__global__ void gather_heads_kernel(HeadShapes shapes, const T* __restrict__ from,
                                    const int32_t* __restrict__ sources, T* __restrict__ to) {
  const int64_t at = thread_in_grid() * N;
  if (at >= shapes.count) return;
  const int64_t row = at / shapes.to_cols;
  const int64_t col =
      row / shapes.tokens * shapes.to_cols + at % shapes.to_cols;  // as if the parts lay side by side
  Floats<N> sum{};
  for (int64_t term = 0; term < shapes.terms; ++term) {
    const int32_t source = sources[col / shapes.head_dim * shapes.terms + term];
    if (source < 0) continue;
    const int64_t from_col = source * shapes.head_dim + col % shapes.head_dim;
    const int64_t from_row = from_col / shapes.from_cols * shapes.tokens + row % shapes.tokens;
    sum += load<N>(from + from_row * shapes.from_cols + from_col % shapes.from_cols);
  }
  store(sum, to + at);
}

}  // namespace

void gather_heads(Queue queue, Tensor from, Tensor sources, int64_t tokens, Tensor to) {
  const HeadShapes shapes{.tokens = tokens,
                          .head_dim = to.elements() / tokens / sources.rows,
                          .from_cols = from.cols,
                          .to_cols = to.cols,
                          .terms = sources.cols,
                          .count = to.elements()};
  dispatch(to.dtype, {from, to, to.flat({0, shapes.head_dim})}, [&]<typename T>(T, auto n) {
    launch(queue, gather_heads_kernel<T, n>, ceil_div(shapes.count, n * kBlock), kBlock, shapes, as<T>(from),
           as<int32_t>(sources), as<T>(to));
  });
}

}  // namespace tlcoord::cuda
