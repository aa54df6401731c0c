// The three matmuls of a linear layer, and how threads share them.

#include <omp.h>

#include <atomic>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/matmul.h"
#include "worker/engine/device/cpu/thin_matmul.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

using cpu::cols_of;
using cpu::rows_of;

constexpr int64_t kLeastWork = 1 << 21;  // multiply-adds in a part
constexpr int64_t kThreadsInABand = 4;
// A part packs or reads one operand again, and needs this much of the other to make up for it.
constexpr int64_t kLeastSide = 64;

// Each thread's share is one large part, and up to `most_small` small ones that another thread can take over.
std::vector<Range> cut_into_parts(int64_t total, int64_t threads, int64_t least, int64_t granule,
                                  int64_t most_small) {
  const int64_t shares = std::clamp<int64_t>(total / least, 1, threads);
  const int64_t small = round_up(std::max(least, total / shares / 8), granule);
  const int64_t small_parts =
      shares == 1 ? 0 : std::clamp<int64_t>(total / shares / small / 2, 0, most_small);
  std::vector<Range> parts;
  for (int64_t share = 1, done = 0; share <= shares; ++share) {
    for (int64_t after = small_parts; after >= 0; --after) {
      const int64_t end = std::min(total, round_up(total * share / shares - after * small, granule));
      parts.push_back({std::exchange(done, end), end});
    }
  }
  return parts;
}

// Parts of the rows stay with the core that has those rows in its cache, but each needs all of b packed.
// Parts of the columns pack nothing twice, unless a is transposed.
bool cuts_rows_of(const cpu::Matmul& matmul, int64_t threads) {
  const int64_t cols = cols_of(matmul.out);
  const bool is_b_large = cols * cpu::depth_in_words(matmul) > cpu::kMostKeptFloats;
  if (is_b_large && !matmul.a.is_transposed && cols >= 2 * kLeastSide * threads) return false;
  return rows_of(matmul.out) >= cols;
}

// One side of the output is cut into parts, and for many threads the other side into bands.
void run_on_all_threads(const cpu::Matmul& matmul) {
  const int64_t rows = rows_of(matmul.out);
  const int64_t cols = cols_of(matmul.out);
  const int64_t depth = cols_of(matmul.a);
  TL_ASSERT(rows_of(matmul.a) == rows && cols_of(matmul.b) == cols && rows_of(matmul.b) == depth);
  TL_ASSERT(rows > 0 && cols > 0 && depth > 0);
  const int64_t threads = omp_get_max_threads();
  const bool cuts_rows = cuts_rows_of(matmul, threads);
  const int64_t banded_side = cuts_rows ? cols : rows;
  const int64_t band_size = round_up(
      std::max(kLeastSide, ceil_div(banded_side, ceil_div(threads, kThreadsInABand))), cpu::kWidestPanel);
  const int64_t bands = ceil_div(banded_side, band_size);
  const bool each_part_packs =
      (cuts_rows || matmul.a.is_transposed) && band_size * cpu::depth_in_words(matmul) > cpu::kMostKeptFloats;
  const std::vector<Range> parts =
      cut_into_parts(cuts_rows ? rows : cols, ceil_div(threads, bands),
                     std::max(kLeastSide, kLeastWork / (band_size * depth)),
                     cuts_rows ? cpu::kTallestStrip : cpu::kWidestPanel, each_part_packs ? 1 : 2);

  static std::atomic<int64_t> ids_used = 0;
  const int64_t first_id = ids_used.fetch_add(bands);
  const auto shared = cuts_rows ? cpu::SharedOperand::Which::kB : cpu::SharedOperand::Which::kA;
  cpu::for_each_index(bands * std::ssize(parts), [&](int64_t index) {
    const Range part = parts[index % parts.size()];
    const int64_t band_index = index / std::ssize(parts);
    const Range band = chunk(banded_side, band_size, band_index);
    cpu::multiply_part(matmul, cuts_rows ? part : band, cuts_rows ? band : part,
                       {shared, first_id + band_index});
  });
}

}  // namespace

void CpuModelKernels::linear(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor y) {
  if (x.rows > cpu::kMostThinRows)
    return run_on_all_threads({x, MatrixView(weight).transposed(), y, residual, bias});
  TL_ASSERT(x.rows == y.rows && weight.rows == y.cols && x.cols == weight.cols);
  thread_local cpu::ThinInput scratch;
  cpu::ThinInput& input = scratch;  // the other threads read this thread's
  input.pack(x, weight);
  cpu::for_each_chunk(y.cols, cpu::kThinColumns,
                      [&](Range cols) { cpu::thin_matmul(input, weight, bias, residual, cols, y); });
}

void CpuModelKernels::linear_input_gradient(Tensor dy, Tensor weight, Tensor dx) {
  run_on_all_threads({dy, weight, dx});
}

void CpuModelKernels::linear_weight_gradient(Tensor dy, Tensor x, Tensor d_weight) {
  run_on_all_threads({MatrixView(dy).transposed(), x, d_weight, d_weight});
}

void CpuModelKernels::matmul(MatrixView a, MatrixView b, MatrixView out, bool accumulate) {
  run_on_all_threads({a, b, out, accumulate ? out.whole : Tensor()});
}

}  // namespace tlcoord
