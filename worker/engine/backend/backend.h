#pragma once

#include <functional>
#include <memory>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

struct BackendOptions {
  Endpoint self;
  Store& store;
  int threads = 1;
  int gpu = 0;  // among those that CUDA shows this process
  std::function<void(const std::string&)> notify;
  Range shares_memory_with{};  // ranks, on CPUs
};

// A device, and the communicators that work on its memory. Destroy the communicators first.
struct Backend {
  std::unique_ptr<Device> device;
  Connect connect;
  // The device outlives an attempt. This gives the `connect` of a later one, and sets its number of threads.
  std::function<Connect(const BackendOptions&)> reconnect;
};

Backend open_cpu_backend(const BackendOptions& options);

Backend open_cuda_backend(const BackendOptions& options);

// Loads our CUDA library and NVIDIA's, but does not touch a GPU. `open_cuda_backend` does this too. Loading
// them at run time lets the programs start on a machine that has none of them.
void load_cuda_library(const std::string& node);

// Replaces the backend's communicators with those of a user's library.
void use_plug_in(const std::string& path, const BackendOptions& options, bool is_on_gpu, Backend& backend);

// The CUDA library's one entry point.
extern "C" [[gnu::visibility("default")]] void tlcoord_open_cuda(const BackendOptions& options,
                                                                 Backend& backend);

}  // namespace tlcoord
