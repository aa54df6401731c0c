#pragma once

#include <cstdint>

namespace tlcoord {

enum class DType { kFloat32, kFloat64, kInt32, kByte };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kByte) return 1;
  return dtype == DType::kFloat64 ? 8 : 4;
}

}  // namespace tlcoord
