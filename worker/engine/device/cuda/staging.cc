#include "worker/engine/device/cuda/staging.h"

#include <cstring>

#include "worker/engine/device/cuda/check.h"

namespace tlcoord::cuda {
namespace {

constexpr int64_t kBufferBytes = 16 << 20;  // the samples of two million tokens

}  // namespace

std::shared_ptr<std::byte> allocate_pinned(int64_t bytes) {
  void* pinned = nullptr;
  check(cudaMallocHost(&pinned, bytes), "pin host memory");
  return {static_cast<std::byte*>(pinned), cudaFreeHost};
}

std::vector<std::span<std::byte>> pinned_pieces(std::span<std::byte> host) {
  constexpr size_t kPieceBytes = 128 << 20;
  std::vector<std::span<std::byte>> pieces;
  for (; !host.empty(); host = host.subspan(pieces.back().size())) {
    const size_t to_boundary = kPieceBytes - reinterpret_cast<uintptr_t>(host.data()) % kPieceBytes;
    pieces.push_back(host.first(std::min(host.size(), to_boundary)));
  }
  return pieces;
}

Staging::Staging(CudaStream& stream) : stream_(stream), buffer_(allocate_pinned(kBufferBytes)) {}

void Staging::upload(const void* host, Tensor to) {
  for (int64_t index = 0; index < ceil_div(to.bytes(), kBufferBytes); ++index) {
    const Range part = chunk(to.bytes(), kBufferBytes, index);
    if (bytes_in_flight_ + part.size() > kBufferBytes) {
      stream_.synchronize();
      bytes_in_flight_ = 0;
    }
    std::byte* staged = buffer_.get() + bytes_in_flight_;
    bytes_in_flight_ += round_up(part.size(), 256);
    std::memcpy(staged, static_cast<const std::byte*>(host) + part.begin, part.size());
    check(
        cudaMemcpyAsync(to.data + part.begin, staged, part.size(), cudaMemcpyHostToDevice, stream_.handle()),
        "upload");
  }
}

void Staging::download(Tensor from, void* host) {
  for (int64_t index = 0; index < ceil_div(from.bytes(), kBufferBytes); ++index) {
    const Range part = chunk(from.bytes(), kBufferBytes, index);
    check(cudaMemcpyAsync(buffer_.get(), from.data + part.begin, part.size(), cudaMemcpyDeviceToHost,
                          stream_.handle()),
          "download");
    stream_.synchronize();
    bytes_in_flight_ = 0;
    std::memcpy(static_cast<std::byte*>(host) + part.begin, buffer_.get(), part.size());
  }
}

void CudaUploader::upload(const void* host, Tensor to) {
  check(cudaSetDevice(gpu_), "select the GPU");
  staging_.upload(host, to);
}

}  // namespace tlcoord::cuda
