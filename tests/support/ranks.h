#pragma once

#include <vector>

#include "common/base/json.h"
#include "worker/engine/backend/backend.h"

// The contract suites test the CPU, or with TL_TEST_DEVICE=cuda whatever GPU library the programs would load.
// TL_TEST_BACKEND is `gloo` or a plug-in's path, to test in place of shared memory or NCCL.
namespace tlcoord::test {

bool is_testing_gpu();

// A device with no peers, in this process.
std::unique_ptr<Device> open_device(std::function<void(const std::string&)> notify);

struct TestRank {
  int rank;
  Device& device;
  const Connect& connect;
  Store& store;
  // As for a later attempt.
  std::function<Connect(std::stop_token abort)> reconnect;
};

// Runs `body` in a process for each rank, and returns their results. On a GPU they all share the first one,
// and this process must not have used it.
std::vector<Json> on_ranks(int size, const std::function<Json(const TestRank&)>& body,
                           Milliseconds timeout = std::chrono::minutes(2),
                           Algorithm algorithm = Algorithm::kAdaptive);

// Device memory that a test fills and reads only by copying.
class Buffers {
 public:
  explicit Buffers(Device& device) : device_(device) {}

  template <typename T>
  Tensor make(const std::vector<T>& values, int64_t rows) {
    DType dtype = std::is_integral_v<T> ? DType::kInt32 : DType::kFloat32;
    if (sizeof(T) != 4) dtype = sizeof(T) == 8 ? DType::kFloat64 : DType::kBFloat16;
    const Tensor tensor{memory_.emplace_back(device_.allocate(values.size() * sizeof(T))).get(), dtype, rows,
                        std::ssize(values) / rows};
    device_.upload(values.data(), tensor);
    return tensor;
  }

  template <typename T = float>
  std::vector<T> read(const Tensor& tensor) const {
    TL_ASSERT(size_of(tensor.dtype) == sizeof(T));
    std::vector<T> values(tensor.elements());
    device_.download(tensor, values.data());
    return values;
  }

  std::string checksum_of(const Tensor& tensor) const;

 private:
  Device& device_;
  std::vector<DeviceMemory> memory_;
};

}  // namespace tlcoord::test
