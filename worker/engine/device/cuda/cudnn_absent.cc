// Takes cudnn.cc's place in a build without cuDNN.

#include "worker/engine/device/cuda/cudnn.h"

namespace tlcoord::cuda {

std::unique_ptr<Cudnn> open_cudnn() { throw CudnnRefusal("tlcoord was built without cuDNN"); }

}  // namespace tlcoord::cuda
