// The files of an export's weights.

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "common/model/model_config.h"
#include "common/model/model_spec.h"
#include "common/weights/export.h"
#include "common/weights/hugging_face.h"
#include "proto/job/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::test {
namespace {

v1::Architecture small_model() {
  v1::ModelSource source;
  source.set_config_json(read_model_config(golden("untied")));
  return parse_model_config(source).architecture;
}

ExportedTensors all_equal_to(float value, DType dtype = DType::kBFloat16) {
  return {
      hugging_face_tensors(small_model()), "transformer.", dtype,
      [value](const ParameterSpec&, const Box& box, float* out) { std::fill_n(out, box.elements(), value); }};
}

// The first value of each tensor.
std::set<float> values_in(const fs::path& folder) {
  const PretrainedWeights weights(folder, small_model());
  std::set<float> values;
  for (const ParameterSpec& tensor : ModelSpec(small_model()).parameters()) {
    float value = 0;
    weights.read(tensor, {{0, 1}, {0, 1}}, &value);
    values.insert(value);
  }
  return values;
}

}  // namespace

TEST_CASE("an export that is cut short leaves the earlier one whole, and the next leaves no stale file") {
  const int64_t earlier_limit = GENERATE(6'000, 10'000, 1'000'000);
  const int64_t limit = GENERATE(10'000, 1'000'000);
  for (int stop_at = 0;; ++stop_at) {
    const Scratch folder;
    write_model_weights(folder.path(), all_equal_to(1), earlier_limit, [] {});
    int calls = 0;
    try {
      write_model_weights(folder.path(), all_equal_to(2), limit, [&] {
        if (calls++ == stop_at) throw Error("stopped");
      });
    } catch (const Error&) {
      CHECK(values_in(folder.path()) == std::set<float>{1});
      CHECK(holds_our_export(folder.path()));
      write_model_weights(folder.path(), all_equal_to(2), limit, [] {});
    }
    CHECK(values_in(folder.path()) == std::set<float>{2});
    std::set<std::string> expected = weight_files(folder.path());
    CHECK((expected.size() > 1) == (limit == 10'000));
    if (expected.size() > 1) expected.insert(kWeightsIndexName);
    CHECK(list_folder(folder.path()) == std::vector(expected.begin(), expected.end()));
    if (calls <= stop_at) break;
  }
}

TEST_CASE("an export shows progress at each tensor") {
  const fs::path checkpoint = source_path("tests/fixtures/checkpoint-v1/out/checkpoints/step-00000003-gen-1");
  const Scratch folder;
  size_t calls = 0;
  export_model(checkpoint, folder.path(), {.on_progress = [&] { ++calls; }});
  CHECK(calls == ModelSpec(CheckpointReader(checkpoint).architecture()).parameters().size());
}

TEST_CASE("fp16 rounds to the nearest even value, and an export refuses what it cannot hold") {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const float below = std::bit_cast<Float16>(bits);
    const float middle = (below + std::bit_cast<Float16>(static_cast<uint16_t>(bits + 1))) / 2;
    const bool is_right = Float16(-below).bits == (bits | 0x8000) &&
                          Float16(middle).bits == bits + bits % 2 &&
                          Float16(std::nextafter(middle, 0.0F)).bits == bits &&
                          Float16(std::nextafter(middle, INFINITY)).bits == bits + 1;
    if (!is_right) FAIL(bits);
  }
  const Scratch folder;
  CHECK_THROWS_WITH(write_model_weights(folder.path(), all_equal_to(1e5, DType::kFloat16), 1'000'000, [] {}),
                    has("too large for fp16"));
}

}  // namespace tlcoord::test
