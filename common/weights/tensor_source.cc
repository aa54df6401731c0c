#include "common/weights/tensor_source.h"

#include <algorithm>

#include "common/base/error.h"

namespace tlcoord {
namespace {

constexpr int64_t kElementsInABand = 2 << 20;

template <typename Narrow>
void round_all(std::span<const float> values, Narrow* out) {
  const float* from = values.data();
#pragma omp simd
  for (size_t i = 0; i < values.size(); ++i) out[i].bits = Narrow(from[i]).bits;
}

}  // namespace

std::vector<Box> bands_of(const Box& box) {
  const int64_t rows = ceil_div(kElementsInABand, box.cols.size());
  std::vector<Box> bands;
  for (int64_t top = box.rows.begin; top < box.rows.end; top += rows)
    bands.push_back({{top, std::min(top + rows, box.rows.end)}, box.cols});
  return bands;
}

void narrow(std::span<const float> values, DType dtype, void* out) {
  TL_ASSERT(size_of(dtype) == 2);
  if (dtype == DType::kBFloat16) {
    round_all(values, static_cast<BFloat16*>(out));
  } else {
    round_all(values, static_cast<Float16*>(out));
  }
}

}  // namespace tlcoord
