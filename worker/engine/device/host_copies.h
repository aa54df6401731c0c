#pragma once

// Bulk copies between a device and the host, beside the device's streams: for snapshots and restores.

#include "worker/engine/device/tensor.h"

namespace tlcoord {

struct Download {
  Tensor from;
  void* to = nullptr;
};

// One thread's copies to the device. Nothing else may touch their targets until `finish` has returned.
class Uploader {
 public:
  virtual ~Uploader() = default;

  virtual void upload(const void* host, Tensor to) = 0;  // `host` is free again on return
  virtual void finish() = 0;
};

}  // namespace tlcoord
