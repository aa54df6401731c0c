#pragma once

#include <span>
#include <vector>

#include "worker/engine/device/cuda/cuda_stream.h"
#include "worker/engine/device/host_copies.h"

namespace tlcoord::cuda {

std::shared_ptr<std::byte> allocate_pinned(int64_t bytes);

// Existing memory is pinned in pieces, which end at fixed addresses, and no copy may span two. Linux 6.11 to
// 6.13 refuse to pin over 2 GB at once, and while the driver pins, it holds up other calls.
std::vector<std::span<std::byte>> pinned_pieces(std::span<std::byte> host);

// Copies between ordinary host memory and the GPU, in a stream's order and through a pinned buffer. Without
// one, CUDA would wait for the stream at every copy.
class Staging {
 public:
  explicit Staging(CudaStream& stream);

  // Waits for the stream only when the buffer is full.
  void upload(const void* host, Tensor to);
  void download(Tensor from, void* host);

 private:
  CudaStream& stream_;
  std::shared_ptr<std::byte> buffer_;
  int64_t bytes_in_flight_ = 0;  // that the stream may not have read yet
};

// It has a stream and a buffer of its own, so that several threads keep the link busy together.
class CudaUploader final : public Uploader {
 public:
  CudaUploader(const Alarm& alarm, int gpu) : gpu_(gpu), stream_(alarm, false) {}

  void upload(const void* host, Tensor to) override;
  void finish() override { stream_.synchronize(); }

 private:
  int gpu_;
  CudaStream stream_;
  Staging staging_{stream_};
};

}  // namespace tlcoord::cuda
