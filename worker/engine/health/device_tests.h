#pragma once

#include "proto/check.proto.h"

namespace tlcoord {

// Tests the CPU, or the first GPU that CUDA shows this process: a copy, a matmul with an exact answer, and
// one training step. Fills in the result's figures, or its fault. A device that is bad enough may crash or
// hang instead.
void test_device(v1::DeviceCheck& result);

}  // namespace tlcoord
