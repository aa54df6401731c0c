#pragma once

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/streams.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

class CpuDevice final : public Device {
 public:
  // Sets the calling thread's OpenMP team, so call the kernels from that thread.
  explicit CpuDevice(int threads);

  ModelKernels& model_kernels() override { return model_kernels_; }
  ExpertKernels& expert_kernels() override { return expert_kernels_; }
  OptimizerKernels& optimizer_kernels() override { return optimizer_kernels_; }
  CodecKernels& codec_kernels() override { return codec_kernels_; }
  Stream& compute_stream() override { return compute_; }
  Stream& communication_stream() override { return communication_; }
  Stream& tp_stream() override { return tp_; }
  void drain() override {
    communication_.drain();
    tp_.drain();
  }

  void lend_scratch(Tensor /*bytes*/) override {}
  void clear(Tensor tensor) override;
  void copy(Tensor from, Tensor to) override;
  void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) override;
  void upload(const void* host, Tensor to) override;
  void download(Tensor from, void* host) override;
  std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) override { return take_memory(bytes); }
  void offload(Tensor from, std::byte* host) override { download(from, host); }
  void fetch(const std::byte* host, Tensor to) override { upload(host, to); }
  void await_offload() override {}
  void download_aside(const std::vector<Download>& downloads) override;
  std::shared_ptr<void> pin(std::span<std::byte> /*host*/) override { return nullptr; }
  std::unique_ptr<Uploader> make_uploader() override;

 private:
  DeviceMemory take_memory(int64_t bytes) override;

  CpuModelKernels model_kernels_;
  CpuExpertKernels expert_kernels_;
  CpuOptimizerKernels optimizer_kernels_;
  CpuCodecKernels codec_kernels_;
  InlineStream compute_;
  ThreadStream communication_;
  ThreadStream tp_;
};

}  // namespace tlcoord
