#pragma once

#include <bit>
#include <cstdint>

namespace tlcoord {

// Nothing is computed in fp16. It is only a form in which weights are stored.
enum class DType { kFloat32, kBFloat16, kFloat64, kInt32, kByte, kFloat16 };

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kByte) return 1;
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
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

// IEEE 754 half precision.
struct Float16 {
  uint16_t bits = 0;

  Float16() = default;
  // To the nearest, and ties to even. From 65,520 on, that is infinity.
  explicit Float16(float value) {
    const auto whole = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = whole & 0x7FFFFFFF;
    if (magnitude >= 0x47800000) {
      bits = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
    } else if (magnitude < 0x38800000) {
      // A subnormal is a multiple of 2^-24, which is the last place of a float between 0.5 and 1.
      bits = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FF;
    } else {
      bits = (magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    }
    bits |= whole >> 16 & 0x8000;
  }
  operator float() const {
    const uint32_t magnitude = bits & 0x7FFF;
    // Moving the fields into place and rescaling the exponent covers subnormals too.
    const float value = magnitude >= 0x7C00 ? std::bit_cast<float>(0x7F800000 | magnitude << 13)
                                            : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
    return (bits & 0x8000) != 0 ? -value : value;
  }
};

}  // namespace tlcoord
