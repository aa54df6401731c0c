// Which samples a step gets, and how replicas and micro-batches share them.

#include "common/data/sample_order.h"

#include <rapidcheck.h>

#include <numeric>

#include "proto/plan.proto.h"
#include "tests/support/catch.h"
#include "worker/engine/runtime/batch_partition.h"
#include "worker/engine/runtime/micro_batches.h"

namespace tlcoord::test {
namespace {

using Numbers = std::vector<int64_t>;

// Each sample's size is its number, from `first` on.
class Numbered final : public SampleSource {
 public:
  Numbered(int64_t first, int64_t count) : first_(first), count_(count) {}
  int64_t count() const override { return count_; }
  uint64_t fingerprint() const override { return first_; }
  bool lengths_vary() const override { return true; }
  int64_t tokens(int64_t index) const override {
    REQUIRE((index >= 0 && index < count_));
    return first_ + index;
  }
  TokenSample read(int64_t /*index*/) const override { return {}; }

 private:
  int64_t first_;
  int64_t count_;
};

SharedSamples numbered(int64_t first, int64_t count) { return std::make_shared<Numbered>(first, count); }

Numbers numbers_of(const SharedSamples& samples, int64_t count) {
  Numbers numbers(count);
  for (int64_t index = 0; index < count; ++index) numbers[index] = samples->tokens(index);
  return numbers;
}

// For examples of which only the last token counts.
std::vector<MicroBatch> packed(const std::vector<int32_t>& lengths, int size, const v1::Plan& plan) {
  std::vector<TokenSample> samples;
  for (const int32_t length : lengths) {
    samples.push_back({std::vector(length, 1), std::vector(length, -1), {length}});
    samples.back().targets.back() = length;
  }
  return pack_micro_batches(samples, size, plan);
}

}  // namespace

TEST_CASE("each epoch is a permutation of its own") {
  const auto epoch = [](int64_t number, int64_t count, int64_t seed) {
    std::vector<int64_t> order(count);
    for (int64_t i = 0; i < count; ++i) order[i] = shuffled_index(number * count + i, count, seed);
    return order;
  };
  CHECK(rc::check([&](int64_t seed, uint8_t number, uint8_t size) {
    std::vector<int64_t> order = epoch(number, size + 1, seed);
    std::sort(order.begin(), order.end());
    for (int64_t i = 0; i <= size; ++i) RC_ASSERT(order[i] == i);
  }));
  CHECK(epoch(0, 37, 0) != epoch(1, 37, 0));
  CHECK(epoch(0, 37, 0) != epoch(0, 37, 1));
}

TEST_CASE("a split puts every sample on one side, in order, and depends on the seed") {
  CHECK(rc::check([&](int64_t seed, uint8_t kept, uint8_t held) {
    const SharedSamples all = numbered(0, kept + held + 2);
    const SplitSamples split = split_samples(all, held + 1, seed);
    Numbers merged;
    std::ranges::merge(numbers_of(split.kept, kept + 1), numbers_of(split.held_out, held + 1),
                       std::back_inserter(merged));
    RC_ASSERT(merged == numbers_of(all, all->count()));
  }));
  const auto held_out = [](int64_t seed) {
    return numbers_of(split_samples(numbered(0, 1000), 4, seed).held_out, 4);
  };
  CHECK(held_out(0) != held_out(1));
  for (int64_t quarter = 0; quarter < 4; ++quarter) CHECK(held_out(0)[quarter] / 250 == quarter);
}

TEST_CASE("a mixture keeps to its weights all along, and each part goes through its own epochs") {
  const Numbers sizes = {7, 100, 30};
  const std::vector<double> weights = {7, 2, 1};
  std::vector<SharedSamples> parts;
  for (int64_t part = 0; part < 3; ++part)
    parts.push_back(in_epochs(numbered(1000 * part, sizes[part]), std::nullopt));
  const SharedSamples mixture = mixture_of(parts, weights);
  CHECK(mixture->count() == 137);
  Numbers taken(3);
  for (int64_t position = 0; position < 2000; ++position) {
    const auto [part, index] = std::div(mixture->tokens(position), int64_t{1000});
    REQUIRE(index == taken[part]++ % sizes[part]);
    REQUIRE(std::abs(static_cast<double>(taken[part]) - (position + 1.0) * weights[part] / 10) <= 1);
  }
  CHECK(mixture->fingerprint() == mixture_of(parts, {0.7, 0.2, 0.1})->fingerprint());
  CHECK(mixture->fingerprint() != mixture_of(parts, {0.6, 0.3, 0.1})->fingerprint());
}

TEST_CASE("replicas share a batch of uneven examples by its tokens, and none goes without") {
  const BatchPartition even{.shares = {3, 3}};
  CHECK(even.samples_of(1, Numbers(6, 10)) == Numbers{3, 4, 5});
  const Numbers tokens = {10, 20, 100, 30, 25, 15};
  CHECK(even.samples_of(0, tokens) == Numbers{2});
  CHECK(even.samples_of(1, tokens) == Numbers{3, 4, 1, 5, 0});
  const BatchPartition uneven{.shares = {1, 0, 2}};
  CHECK(uneven.samples_of(0, {500, 1, 2}) == Numbers{2, 1});
  CHECK(uneven.samples_of(1, {500, 1, 2}).empty());
}

TEST_CASE("examples are packed without padding, and only their counted tokens get logits") {
  v1::Plan plan;
  plan.set_sequence_length(200);
  plan.set_pp(1);
  const std::vector<int32_t> lengths = {9, 10, 200, 7, 190, 10, 3, 8};
  const std::vector<MicroBatch> parts = packed(lengths, 2, plan);
  REQUIRE(parts.size() == 2);
  CHECK(parts[0].lengths == std::vector{200, 10, 7, 3});
  CHECK(parts[0].counted_rows == std::vector{199, 209, 216, 219});
  CHECK(parts[0].targets == parts[0].lengths);
  CHECK(parts[0].positions[200] == 0);
  CHECK(parts[0].tokens() + parts[1].tokens() == 437);

  plan.set_pp(2);
  CHECK(packed(lengths, 2, plan).size() == 4);
  plan.set_pp(1);
  plan.set_device(v1::DEVICE_CUDA);
  const MicroBatch on_gpu = packed(lengths, 2, plan).front();
  CHECK(on_gpu.tokens() == 256);
  CHECK(on_gpu.targets.size() == 128);
}

}  // namespace tlcoord::test
