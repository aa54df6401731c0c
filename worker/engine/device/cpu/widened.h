#pragma once

#include <memory>

#include "worker/engine/device/cpu/work.h"

namespace tlcoord::cpu {

// An fp32 copy of a kernel's argument, for as long as the call lasts. One that is fp32 already is not copied.
template <bool kIsRead, bool kIsWritten>
class Widened {
 public:
  explicit Widened(Tensor narrow) : narrow_(narrow), wide_(narrow) {
    if (!narrow || narrow.dtype == DType::kFloat32) return;
    values_ = std::make_unique_for_overwrite<float[]>(narrow.elements());
    wide_ = {reinterpret_cast<std::byte*>(values_.get()), DType::kFloat32, narrow.rows, narrow.cols};
    if (kIsRead) cpu::convert<BFloat16, float>(narrow_, wide_);
  }
  ~Widened() {
    if (kIsWritten && values_) cpu::convert<float, BFloat16>(wide_, narrow_);
  }

  operator Tensor() const { return wide_; }

 private:
  Tensor narrow_;
  std::unique_ptr<float[]> values_;
  Tensor wide_;
};

using In = Widened<true, false>;
using Out = Widened<false, true>;
using InOut = Widened<true, true>;

}  // namespace tlcoord::cpu
