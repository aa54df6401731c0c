#pragma once

#include <functional>
#include <span>
#include <vector>

#include "common/base/dtype.h"
#include "common/model/parameter_spec.h"

// Weights travel between files and devices as boxes of fp32 values.
namespace tlcoord {

// Fills `out`, row by row, with a box of a logical tensor.
using TensorSource = std::function<void(const ParameterSpec& tensor, const Box& box, float* out)>;

// Cuts a box into runs of whole rows, so that a large tensor needs no large buffer.
std::vector<Box> bands_of(const Box& box);

// Rounds to bf16 or fp16.
void narrow(std::span<const float> values, DType dtype, void* out);

}  // namespace tlcoord
