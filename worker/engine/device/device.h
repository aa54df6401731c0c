#pragma once

#include <memory>
#include <span>
#include <vector>

#include "common/base/units.h"
#include "worker/engine/device/codec_kernels.h"
#include "worker/engine/device/expert_kernels.h"
#include "worker/engine/device/host_copies.h"
#include "worker/engine/device/model_kernels.h"
#include "worker/engine/device/optimizer_kernels.h"
#include "worker/engine/device/stream.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

using DeviceMemory = std::shared_ptr<std::byte>;

// A CPU or a GPU: its memory, its streams, and four sets of kernels. Kernels and copies run in order on the
// compute stream, and give the same bits for the same input.
class Device {
 public:
  virtual ~Device() = default;

  virtual ModelKernels& model_kernels() = 0;
  virtual ExpertKernels& expert_kernels() = 0;
  virtual OptimizerKernels& optimizer_kernels() = 0;
  virtual CodecKernels& codec_kernels() = 0;

  virtual Stream& compute_stream() = 0;
  // For gradient reduction and ZeRO's gathers.
  virtual Stream& communication_stream() = 0;
  // For TP's collectives and EP's all-to-alls, which run beside a matmul and must not queue behind those.
  virtual Stream& tp_stream() = 0;

  // After an abort: waits until no stream has work left, and forgets their errors. What collectives were
  // writing is then undefined. Throws if the device itself has failed.
  virtual void drain() = 0;

  // Zeroed, and aligned to 256 bytes.
  DeviceMemory allocate(int64_t bytes) {
    if (bytes > limit_ - allocated_) {
      throw InputError("a rank needs {} or more, but resources.max_memory_per_device is {}; raise it",
                       format_size(allocated_ + bytes), format_size(limit_));
    }
    allocated_ += bytes;
    return bytes > 0 ? take_memory(bytes) : nullptr;
  }
  // Restarts the count of allocated bytes, and limits it. Arenas last as long as their attempt, so the count
  // never falls.
  void limit_memory(int64_t bytes) {
    limit_ = bytes;
    allocated_ = 0;
  }
  int64_t allocated_bytes() const { return allocated_; }
  // Counts arenas that an earlier attempt has left to this one.
  void count_kept_bytes(int64_t bytes) { allocated_ += bytes; }
  // Gives the kernels their workspace, which the plan counts. It must outlast their calls.
  virtual void lend_scratch(Tensor bytes) = 0;

  virtual void clear(Tensor tensor) = 0;
  virtual void copy(Tensor from, Tensor to) = 0;  // also from fp32 to bf16
  // to[:, at:] = from[:, cols]
  virtual void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) = 0;

  // Small copies from and to any host memory.
  virtual void upload(const void* host, Tensor to) = 0;  // `host` is free again on return
  virtual void download(Tensor from, void* host) = 0;    // waits for the compute stream

  // Offload: zeroed, pinned host memory, and copies to and from it. A copy starts after the kernels so far,
  // and runs beside later ones until `await_offload`.
  virtual std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) = 0;
  virtual void offload(Tensor from, std::byte* host) = 0;
  virtual void fetch(const std::byte* host, Tensor to) = 0;
  virtual void await_offload() = 0;

  // Snapshots and restores: bulk copies that any thread may make while the streams go on.
  // Starts all copies and then waits once. All work that writes their sources must be known to be done. On a
  // GPU only pinned targets are reached at the link's speed.
  virtual void download_aside(const std::vector<Download>& downloads) = 0;
  // Pins host memory for as long as the result lives. Throws an Error if the driver refuses.
  virtual std::shared_ptr<void> pin(std::span<std::byte> host) = 0;
  virtual std::unique_ptr<Uploader> make_uploader() = 0;

 private:
  virtual DeviceMemory take_memory(int64_t bytes) = 0;

  int64_t limit_ = INT64_MAX;
  int64_t allocated_ = 0;
};

}  // namespace tlcoord
