#include "worker/engine/backend/backend.h"

#include <dlfcn.h>
#include <omp.h>

#include "common/base/host.h"
#include "worker/engine/comm/decorators.h"
#include "worker/engine/comm/gloo_backend.h"
#include "worker/engine/comm/plug_in_backend.h"
#include "worker/engine/comm/shared_memory_backend.h"
#include "worker/engine/device/cpu/cpu_device.h"

namespace tlcoord {

namespace {

Connect connect_cpus(const BackendOptions& options) {
  omp_set_num_threads(options.threads);
  return shared_memory_backend(options.self, options.store, options.shares_memory_with,
                               gloo_backend(options.self, options.store));
}

decltype(&tlcoord_open_cuda) cuda_entry_point(const std::string& node) {
  if (!path_exists(cuda_library_path())) {
    throw InputError(
        "the library {} is missing on {}; build again where the CUDA toolkit and NCCL are installed, or set "
        "resources.device to cpu",
        cuda_library_path().string(), node);
  }
  void* library = dlopen(cuda_library_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library != nullptr ? dlsym(library, "tlcoord_open_cuda") : nullptr;
  if (entry == nullptr) {
    throw InputError(
        "a library for GPUs is missing on {}: {}; install it, or add its folder to the worker's "
        "LD_LIBRARY_PATH",
        node, dlerror());
  }
  return reinterpret_cast<decltype(&tlcoord_open_cuda)>(entry);
}

}  // namespace

Backend open_cpu_backend(const BackendOptions& options) {
  return {std::make_unique<CpuDevice>(options.threads), connect_cpus(options), connect_cpus};
}

Backend open_cuda_backend(const BackendOptions& options) {
  Backend backend;
  cuda_entry_point(options.self.node)(options, backend);
  backend.reconnect = [connect_gpus = backend.reconnect](const BackendOptions& later) {
    omp_set_num_threads(later.threads);  // initial weights are drawn on the host
    return connect_gpus(later);
  };
  backend.connect = backend.reconnect(options);
  return backend;
}

void load_cuda_library(const std::string& node) { cuda_entry_point(node); }

void use_plug_in(const std::string& path, const BackendOptions& options, bool is_on_gpu, Backend& backend) {
  backend.connect = plug_in_backend(path, options.self, options.store);
  if (!is_on_gpu) return;
  backend.connect = [on_host = backend.connect, &device = *backend.device](
                        const std::string& name, const std::vector<int>& members, Communicator* /*parent*/) {
    std::unique_ptr<Communicator> group = on_host(name, members, nullptr);
    return members.size() > 1 ? through_host(std::move(group), device) : std::move(group);
  };
}

}  // namespace tlcoord
