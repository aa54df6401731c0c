#pragma once

#include "worker/engine/device/tensor.h"

namespace tlcoord::cpu {

// A pointer to activations, which are fp32 or bf16. Kernels widen each value as they load it and round it as
// they store it, so both precisions run the same code, and neither copies a tensor.
class Elements {
 public:
  Elements() = default;
  Elements(float* values) : data_(reinterpret_cast<std::byte*>(values)) {}
  // The start of a row. Null for an empty tensor.
  explicit Elements(const Tensor& tensor, int64_t row = 0) : is_bf16_(tensor.dtype == DType::kBFloat16) {
    TL_ASSERT(is_bf16_ || tensor.dtype == DType::kFloat32);
    if (tensor) data_ = tensor.data + row * tensor.cols * element_bytes();
  }

  explicit operator bool() const { return data_ != nullptr; }
  bool is_bf16() const { return is_bf16_; }
  int64_t element_bytes() const { return is_bf16_ ? 2 : 4; }
  std::byte* bytes() const { return data_; }
  float* fp32() const { return reinterpret_cast<float*>(data_); }
  BFloat16* bf16() const { return reinterpret_cast<BFloat16*>(data_); }

  // Null stays null, so that an optional argument can be passed on.
  Elements operator+(int64_t count) const {
    Elements moved = *this;
    if (data_ != nullptr) moved.data_ += count * element_bytes();
    return moved;
  }

  float operator[](int64_t index) const { return is_bf16_ ? float{bf16()[index]} : fp32()[index]; }
  void set(int64_t index, float value) const {
    if (is_bf16_) {
      bf16()[index] = BFloat16(value);
    } else {
      fp32()[index] = value;
    }
  }

 private:
  std::byte* data_ = nullptr;
  bool is_bf16_ = false;
};

// Rows of activations that lie `stride` elements apart.
struct StridedRows {
  Elements first;
  int64_t stride = 0;

  explicit operator bool() const { return static_cast<bool>(first); }
  Elements operator[](int64_t index) const { return first + index * stride; }
  StridedRows from(int64_t row, int64_t col) const { return {first + (row * stride + col), stride}; }
};

inline StridedRows rows_in(const Tensor& tensor) { return {Elements(tensor), tensor.cols}; }

}  // namespace tlcoord::cpu
