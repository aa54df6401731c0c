// The backward pass sorts the tokens, so that it can add up each one's rows in order, without atomics. The
// sorted list is cut into equal segments, which keeps a frequent token from holding up one block.

#include "worker/engine/device/cuda/kernels/common.cuh"

namespace tlcoord::cuda {
namespace {

constexpr int64_t kMostTokensAtOnce = 8192;  // the sort is quadratic
constexpr int kSegment = 16;

struct Entry {
  int32_t token;
  int32_t position;
};

template <typename Stored, typename T, int N>
__global__ void embed_kernel(const int32_t* tokens, const Stored* table, Range vocabulary, bool accumulate,
                             int cols, T* out) {
  const int64_t t = blockIdx.x;
  const bool is_ours = tokens[t] >= vocabulary.begin && tokens[t] < vocabulary.end;
  for (int col = threadIdx.x * N; col < cols; col += blockDim.x * N) {
    Floats<N> values = is_ours ? load<N>(table + (tokens[t] - vocabulary.begin) * cols + col) : Floats<N>{};
    if (accumulate) values += load<N>(out + t * cols + col);
    store(values, out + t * cols + col);
  }
}

// A warp counts the entries that come before its own.
__global__ void sort_kernel(const int32_t* __restrict__ tokens, int count, Entry* sorted) {
  const int own = warp_in_grid();
  if (own >= count) return;
  const int32_t token = tokens[own];
  int before = 0;
#pragma unroll 8
  for (int other = lane(); other < count; other += kWarp)
    before += tokens[other] < token || (tokens[other] == token && other < own) ? 1 : 0;
  before = warp_reduce(before);
  if (lane() == 0) sorted[before] = {token, own};
}

struct Segments {
  const Entry* sorted;
  int count;
  int cols;
  Range vocabulary;
  int32_t padding_id;
  float* d_table;
  float* carries;  // for each segment, its part of a run of one token that began in an earlier one

  __device__ int32_t first_token(int segment) const { return sorted[segment * kSegment].token; }
  __device__ bool continues(int segment, int32_t token) const {
    return segment > 0 && segment * kSegment < count && first_token(segment) == token &&
           sorted[segment * kSegment - 1].token == token;
  }
  __device__ float* carry(int segment) const { return carries + int64_t{segment} * cols; }

  template <int N>
  __device__ void add_to_table(const Floats<N>& sums, int32_t token, int col) const {
    if (token >= vocabulary.begin && token < vocabulary.end && token != padding_id)
      add_to(sums, d_table + (token - vocabulary.begin) * cols + col);
  }
};

template <typename T, int N>
__global__ void add_segments_kernel(Segments in, const T* d_out) {
  const int segment = blockIdx.x;
  const int end = in.count < (segment + 1) * kSegment ? in.count : (segment + 1) * kSegment;
  for (int col = threadIdx.x * N; col < in.cols; col += blockDim.x * N) {
    Floats<N> sums{};
    for (int at = segment * kSegment; at < end; ++at) {
      const Entry entry = in.sorted[at];
      sums += load<N>(d_out + int64_t{entry.position} * in.cols + col);
      if (at + 1 < end && in.sorted[at + 1].token == entry.token) continue;
      if (in.continues(segment, entry.token)) {
        store(sums, in.carry(segment) + col);
      } else {
        in.add_to_table(sums, entry.token, col);
      }
      sums = {};
    }
  }
}

// The first segment that continues a run adds all of the run's carries.
template <int N>
__global__ void add_carries_kernel(Segments in) {
  const int segment = blockIdx.x;
  const int32_t token = in.first_token(segment);
  if (!in.continues(segment, token) || in.continues(segment - 1, token)) return;
  for (int col = threadIdx.x * N; col < in.cols; col += blockDim.x * N) {
    Floats<N> sums{};
    for (int next = segment; in.continues(next, token); ++next) sums += load<N>(in.carry(next) + col);
    in.add_to_table(sums, token, col);
  }
}

}  // namespace

void embed(Queue queue, Tensor ids, Tensor table, int64_t first_id, Tensor out, bool accumulate) {
  const auto look_up = [&]<typename Stored, typename T>(Stored, T, auto n) {
    launch(queue, embed_kernel<Stored, T, n>, out.rows, threads_for(out.cols / n, kBlock), as<int32_t>(ids),
           as<Stored>(table), Range{first_id, first_id + table.rows}, accumulate, out.cols, as<T>(out));
  };
  if (table.dtype == out.dtype) {
    dispatch(out.dtype, {table, out}, [&](auto element, auto n) { look_up(element, element, n); });
  } else {
    dispatch_widening(table, out, [&](auto element, auto n) { look_up(element, float(), n); });
  }
}

void embed_backward(Queue queue, Tensor ids, Tensor d_out, int64_t first_id, int32_t padding_id,
                    Tensor d_table) {
  const Tensor sorted = queue.take(DType::kInt32, kMostTokensAtOnce, 2);
  const int64_t carries_that_fit = queue.scratch.bytes() / (d_out.cols * size_of(DType::kFloat32));
  const int64_t at_once = std::min(kMostTokensAtOnce, kSegment * carries_that_fit);
  for (int64_t index = 0; index < ceil_div(d_out.rows, at_once); ++index) {
    const Range rows = chunk(d_out.rows, at_once, index);
    const auto count = static_cast<int>(rows.size());
    const Segments segments{as<Entry>(sorted),
                            count,
                            static_cast<int>(d_out.cols),
                            {first_id, first_id + d_table.rows},
                            padding_id,
                            as(d_table),
                            as(queue.scratch)};
    launch(queue, sort_kernel, ceil_div(count, kWarpsPerBlock), kBlock, as<int32_t>(ids.row_range(rows)),
           count, as<Entry>(sorted));
    dispatch(d_out.dtype, {d_out, d_table}, [&]<typename T>(T, auto n) {
      const int64_t threads = threads_for(d_out.cols / n, kBlock);
      launch(queue, add_segments_kernel<T, n>, ceil_div(count, kSegment), threads, segments,
             as<T>(d_out.row_range(rows)));
      launch(queue, add_carries_kernel<n>, ceil_div(count, kSegment), threads, segments);
    });
  }
}

}  // namespace tlcoord::cuda
