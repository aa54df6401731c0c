#pragma once

#include <functional>

#include "worker/engine/device/cuda/attention_view.h"
#include "worker/engine/device/cuda/queue.h"

namespace tlcoord::cuda {

// Attention over packed sequences, regrouped as common/base/attention_tiling.h describes. `attend` runs a
// group, whose sequences have one length. It is the backward pass if `packed` has gradients.
void run_packed_attention(const Queue& queue, const AttentionTensors& packed,
                          const std::function<void(const AttentionTensors&)>& attend);

}  // namespace tlcoord::cuda
