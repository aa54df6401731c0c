#pragma once

#include <hwy/targets.h>

#include <cmath>
#include <numeric>
#include <random>

#include "tests/support/catch.h"
#include "tests/support/ranks.h"

namespace tlcoord::test {

using Values = std::vector<double>;

inline double dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline Values add_scaled(Values a, double factor, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += factor * b[i];
  return a;
}

// A device under test in one precision, with seeded inputs.
class Bench {
 public:
  // Little scratch memory makes kernels take their work in turns.
  explicit Bench(DType dtype, int64_t scratch_bytes)
      : working(dtype), owner_(open_device([this](const std::string& notice) { notices += notice; })) {
    const Tensor garbage = buffers.make(std::vector<float>(scratch_bytes / 4, NAN), 1);
    device.lend_scratch({garbage.data, DType::kByte, 1, garbage.bytes()});
  }

  Values draw(int64_t count, float deviation = 1) {
    Values values(count);
    std::normal_distribution<float> normal(0, deviation);
    for (double& value : values) value = normal(generator_);
    return values;
  }

  Tensor put32(const Values& values, int64_t rows) {
    return buffers.make(std::vector<float>(values.begin(), values.end()), rows);
  }
  Tensor random32(int64_t rows, int64_t cols) { return put32(draw(rows * cols), rows); }
  Tensor poisoned32(int64_t rows, int64_t cols) { return put32(Values(rows * cols, NAN), rows); }

  // In the working precision.
  Tensor put(const Values& values, int64_t rows) {
    if (working == DType::kFloat32) return put32(values, rows);
    return buffers.make(std::vector<BFloat16>(values.begin(), values.end()), rows);
  }
  Tensor random(int64_t rows, int64_t cols, float deviation = 1) {
    return put(draw(rows * cols, deviation), rows);
  }
  Tensor poisoned(int64_t rows, int64_t cols) { return put(Values(rows * cols, NAN), rows); }

  Values get(const Tensor& tensor) const {
    const auto widen = [](const auto& values) { return Values(values.begin(), values.end()); };
    return tensor.dtype == DType::kBFloat16 ? widen(buffers.read<BFloat16>(tensor))
                                            : widen(buffers.read(tensor));
  }

  void check(const Tensor& actual, const Values& expected) const {
    const Values error = add_scaled(get(actual), -1, expected);
    CHECK(std::sqrt(dot(error, error)) <= tolerance(actual) * std::sqrt(dot(expected, expected)));
  }

  // What `gradient` has gained since `before` should be the gradient of dot(function(x), d_out).
  void check_gradient(const Tensor& gradient, const std::function<Values(const Values&)>& function,
                      const Values& x, const Values& d_out, const Values& before = {}) {
    constexpr double kStep = 1e-5;
    const Values gained = before.empty() ? get(gradient) : add_scaled(get(gradient), -1, before);
    const Values direction = draw(std::ssize(x));
    const double slope = dot(add_scaled(function(add_scaled(x, kStep, direction)), -1,
                                        function(add_scaled(x, -kStep, direction))),
                             d_out) /
                         (2 * kStep);
    CHECK(std::abs(dot(gained, direction) - slope) <=
          4 * tolerance(gradient) * std::sqrt(dot(gained, gained)) + 1e-9);
  }

  const DType working;
  std::string notices;

 private:
  // Of the norm: about 16 units in the last place of fp32, and one of bf16.
  static double tolerance(const Tensor& result) { return result.dtype == DType::kBFloat16 ? 0x1p-8 : 2e-6; }

  std::mt19937 generator_{1};
  std::unique_ptr<Device> owner_;

 public:
  Device& device = *owner_;
  ModelKernels& kernels = device.model_kernels();
  Buffers buffers{device};
};

// In both precisions, and on a CPU with each instruction set.
inline void on_every_device(const std::function<void(Bench&)>& test, int64_t scratch_bytes = 128 << 10) {
  const auto run = [&](const char* instructions) {
    for (const DType working : {DType::kBFloat16, DType::kFloat32}) {
      INFO(instructions << (working == DType::kBFloat16 ? " in bf16" : " in fp32"));
      Bench bench(working, scratch_bytes);
      test(bench);
    }
  };
  if (is_testing_gpu()) return run("the GPU");
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    run(hwy::TargetName(target));
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace tlcoord::test
