#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <vector>

#include "worker/engine/comm/gloo_backend.h"
#include "worker/engine/device/cpu/cpu_device.h"

namespace tlcoord::test {

// A Store for ranks that are threads of one process.
class SharedStore final : public Store {
 public:
  KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& wants,
                     std::optional<Milliseconds> /*timeout*/) override {
    std::unique_lock lock(mutex_);
    values_.insert(puts.begin(), puts.end());
    changed_.notify_all();
    KeyValues found;
    for (const std::string& key : wants) {
      changed_.wait(lock, [&] { return values_.contains(key); });
      found[key] = values_[key];
    }
    return found;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  KeyValues values_;
};

// Runs body(rank, device, connect) on a thread for each rank, over real sockets, and returns the results.
template <typename Body>
auto on_ranks(int size, Body body, Milliseconds timeout = std::chrono::minutes(2)) {
  SharedStore store;
  const auto run = [&](int rank) {
    CpuDevice device(1);
    return body(rank, device, gloo_backend({rank, "here", "127.0.0.1", timeout}, store));
  };
  std::vector<std::future<decltype(run(0))>> futures(size);
  for (int rank = 0; rank < size; ++rank) futures[rank] = std::async(std::launch::async, run, rank);
  std::vector<decltype(run(0))> results;
  for (auto& future : futures) results.push_back(future.get());
  return results;
}

// Device memory that a test fills and reads only by copying.
class Buffers {
 public:
  explicit Buffers(Device& device) : device_(device) {}

  template <typename T>
  Tensor make(const std::vector<T>& values, int64_t rows) {
    const DType dtype =
        std::is_integral_v<T> ? DType::kInt32 : (sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32);
    const Tensor tensor{memory_.emplace_back(device_.allocate(values.size() * sizeof(T))).get(), dtype, rows,
                        std::ssize(values) / rows};
    device_.upload(values.data(), tensor);
    return tensor;
  }

  template <typename T = float>
  std::vector<T> read(const Tensor& tensor) const {
    std::vector<T> values(tensor.elements());
    device_.download(tensor, values.data());
    return values;
  }

 private:
  Device& device_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace tlcoord::test
