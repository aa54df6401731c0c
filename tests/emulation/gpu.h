#pragma once

// The core of the emulated GPU, which the doubles of the CUDA runtime, cuBLASLt, cuDNN and NCCL share.

#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <cstdlib>
#include <functional>
#include <string>

namespace tlcoord::emulation {

// Ends the process, naming the documented rule that was broken.
inline void require(bool holds, std::string_view rule) {
  if (holds) return;
  fmt::print(stderr, "emulated GPU: a rule was broken: {}\n", rule);
  std::abort();
}

void require_on_device(const void* data, size_t bytes);
std::string current_gpu();  // its UUID

inline bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  const auto a_begin = reinterpret_cast<uintptr_t>(a);
  const auto b_begin = reinterpret_cast<uintptr_t>(b);
  return a_begin < b_begin + b_bytes && b_begin < a_begin + a_bytes;
}

// Work runs as late as CUDA allows: only once the host waits for it. And what a stream is going to wait for
// runs before its own earlier work. So a wait that is missing in either direction gives a wrong result.
void enqueue(cudaStream_t stream, std::function<void()> work);
// While a stream is reserved, adding to it breaks a rule.
void reserve(cudaStream_t stream, bool is_reserved);
void finish_all_streams();

}  // namespace tlcoord::emulation

// For tests, which find them with dlsym.
extern "C" {
[[gnu::visibility("default")]] int emulated_host_waits();
[[gnu::visibility("default")]] int emulated_allocations();
[[gnu::visibility("default")]] int emulated_graphs_compiled();
}
