#pragma once

#include <bit>
#include <cstdint>

namespace tlcoord {

enum class DType { kFloat32, kBFloat16, kFloat64, kInt32, kByte };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kByte) return 1;
  if (dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat64 ? 8 : 4;
}

// The upper half of a float.
struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;
  // To the nearest, and ties to even.
  explicit BFloat16(float value) {
    const auto whole = std::bit_cast<uint32_t>(value);
    const bool is_nan = (whole & 0x7FFFFFFF) > 0x7F800000;
    bits = is_nan ? 0x7FC0 : (whole + 0x7FFF + (whole >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

}  // namespace tlcoord
