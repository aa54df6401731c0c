#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/engine/device/cuda/cuda_kernels.h"
#include "worker/engine/device/cuda/cuda_stream.h"
#include "worker/engine/device/cuda/staging.h"

namespace tlcoord::cuda {

// The calling thread's current GPU. Only `download` waits for it.
class CudaDevice final : public Device {
 public:
  explicit CudaDevice(std::function<void(const std::string&)> notify);

  Alarm& alarm() { return alarm_; }

  ModelKernels& model_kernels() override { return model_kernels_; }
  ExpertKernels& expert_kernels() override { return expert_kernels_; }
  OptimizerKernels& optimizer_kernels() override { return optimizer_kernels_; }
  CodecKernels& codec_kernels() override { return codec_kernels_; }
  void lend_scratch(Tensor bytes) override { queue_.scratch = bytes; }
  Stream& compute_stream() override { return compute_; }
  Stream& communication_stream() override { return communication_; }
  Stream& tp_stream() override { return tp_; }
  void drain() override;

  void upload(const void* host, Tensor to) override { staging_.upload(host, to); }
  void download(Tensor from, void* host) override { staging_.download(from, host); }
  void copy(Tensor from, Tensor to) override;
  void copy_columns(Tensor from, Range cols, Tensor to, int64_t at) override;
  void download_aside(const std::vector<Download>& downloads) override;
  std::shared_ptr<void> pin(std::span<std::byte> host) override;
  std::unique_ptr<Uploader> make_uploader() override;
  std::shared_ptr<std::byte> allocate_on_host(int64_t bytes) override;
  void offload(Tensor from, std::byte* host) override;
  void fetch(const std::byte* host, Tensor to) override;
  void await_offload() override;
  void clear(Tensor tensor) override;

 private:
  DeviceMemory take_memory(int64_t bytes) override;

  Alarm alarm_;
  CudaStream compute_{alarm_, false};
  CudaStream communication_{alarm_, true};
  CudaStream tp_{alarm_, true};
  // One for each direction, which the link carries at once.
  CudaStream to_host_{alarm_, false};
  CudaStream from_host_{alarm_, false};
  Queue queue_{compute_.handle()};
  Staging staging_{compute_};
  int gpu_ = 0;
  std::mutex aside_mutex_;
  CudaStream aside_{alarm_, false};
  CudaModelKernels model_kernels_;
  CudaExpertKernels expert_kernels_{queue_, model_kernels_};
  CudaOptimizerKernels optimizer_kernels_{queue_};
  CudaCodecKernels codec_kernels_{queue_};
};

}  // namespace tlcoord::cuda
