#pragma once

#include <cstddef>

#include "common/base/arithmetic.h"
#include "common/base/dtype.h"
#include "common/base/error.h"

namespace tlcoord {

// A view of a dense, row-major matrix in device memory. Only a Device may look behind `data`.
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;

  explicit operator bool() const { return data != nullptr; }
  int64_t elements() const { return rows * cols; }
  int64_t bytes() const { return elements() * size_of(dtype); }

  Tensor row_range(Range range) const {
    TL_ASSERT(0 <= range.begin && range.begin <= range.end && range.end <= rows);
    return {data + range.begin * cols * size_of(dtype), dtype, range.size(), cols};
  }
  Tensor first_rows(int64_t count) const { return row_range({0, count}); }

  // A run of elements, as one row.
  Tensor flat(Range range) const {
    return Tensor{data, dtype, elements(), 1}.row_range(range).reshaped(1, range.size());
  }
  // The first elements, in the shape of a tensor that is no larger.
  Tensor first_elements_as(const Tensor& other) const {
    return flat({0, other.elements()}).reshaped(other.rows, other.cols);
  }

  Tensor reshaped(int64_t new_rows, int64_t new_cols) const {
    TL_ASSERT(new_rows * new_cols == elements());
    return {data, dtype, new_rows, new_cols};
  }
};

}  // namespace tlcoord
