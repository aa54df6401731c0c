#include "common/weights/random_weights.h"

#include <cmath>
#include <numbers>

#include "common/base/hash.h"
#include "common/base/parallel.h"

namespace tlcoord {
namespace {

constexpr int64_t kElementsPerTask = 1 << 16;

// The Box-Muller transform of two 24-bit halves of one random word.
float standard_normal(uint64_t key, uint64_t index) {
  const uint64_t bits = scramble(key + scramble(index));
  const float radial = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float angular = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radial)) * std::cos(2 * std::numbers::pi_v<float> * angular);
}

float random_value(const Init& init, uint64_t key, uint64_t index) {
  if (init.uniform_bound == 0)
    return static_cast<float>(init.mean) +
           static_cast<float>(init.standard_deviation) * standard_normal(key, index);
  const float fraction = static_cast<float>(scramble(key + scramble(index)) >> 40) * 0x1p-24F;
  return static_cast<float>(init.uniform_bound) * (2 * fraction - 1);
}

}  // namespace

TensorSource random_weights(int64_t seed, int threads) {
  return [seed, threads](const ParameterSpec& tensor, const Box& box, float* out) {
    const uint64_t key = checksum(tensor.name, seed);
    const int64_t rows_per_task = ceil_div(kElementsPerTask, box.cols.size());
    for_each_in_parallel(
        ceil_div(box.rows.size(), rows_per_task), threads, [&](int64_t index, int /*thread*/) {
          const Range rows = chunk(box.rows.size(), rows_per_task, index);
          float* to = out + rows.begin * box.cols.size();
          for (int64_t row = box.rows.begin + rows.begin; row < box.rows.begin + rows.end; ++row) {
            for (int64_t col = box.cols.begin; col < box.cols.end; ++col)
              *to++ = random_value(tensor.init, key, row * tensor.cols + col);
          }
        });
  };
}

}  // namespace tlcoord
