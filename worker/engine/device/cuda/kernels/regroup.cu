// Copies between packed sequences and sequences that are padded to one length.

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

template <typename T, int N, bool kPads>
__global__ void regroup_kernel(SequenceGroup group, int64_t planes, int64_t cols, T* packed, T* padded) {
  const int64_t at = thread_in_grid() * N;
  const int64_t plane_size = group.padded_length * cols;
  const int64_t sequence = at / plane_size / planes;
  if (sequence >= group.count) return;
  const int64_t filled = group.lengths[sequence] * cols;
  const int64_t offset = at % plane_size;
  T* const own = packed + group.first_rows[sequence] * planes * cols + at / plane_size % planes * filled;
  if constexpr (kPads) {
    store(offset < filled ? load<N>(own + offset) : Floats<N>{}, padded + at);
  } else if (offset < filled) {
    store(load<N>(padded + at), own + offset);
  }
}

template <bool kPads>
void regroup(const Queue& queue, const SequenceGroup& group, int64_t planes, Tensor packed, Tensor padded) {
  TL_ASSERT(padded.rows == group.count * planes * group.padded_length && padded.cols == packed.cols);
  dispatch(packed.dtype, {packed, padded}, [&]<typename T>(T, auto n) {
    launch(queue, regroup_kernel<T, n, kPads>, ceil_div(padded.elements(), n * kBlock), kBlock, group, planes,
           packed.cols, as<T>(packed), as<T>(padded));
  });
}

}  // namespace

void pad_sequences(Queue queue, const SequenceGroup& group, int64_t planes, Tensor packed, Tensor padded) {
  regroup<true>(queue, group, planes, packed, padded);
}

void pack_sequences(Queue queue, const SequenceGroup& group, int64_t planes, Tensor padded, Tensor packed) {
  regroup<false>(queue, group, planes, packed, padded);
}

}  // namespace tlcoord::cuda
