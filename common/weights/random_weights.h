#pragma once

#include "common/weights/tensor_source.h"

namespace tlcoord {

// Each value depends only on the seed, the tensor's name and its global index, so every layout starts from
// the same model.
TensorSource random_weights(int64_t seed, int threads = 1);

}  // namespace tlcoord
