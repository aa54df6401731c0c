#include "common/weights/lora_weights.h"

#include <algorithm>
#include <map>
#include <memory>

#include "common/base/hash.h"
#include "common/base/parallel.h"
#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "common/weights/random_weights.h"

namespace tlcoord {
namespace {

constexpr int64_t kRowsPerTask = 64;

struct Factors {
  ParameterSpec a;
  ParameterSpec b;
};

// By the name of the weight that they adapt.
std::map<std::string, Factors> factors_of(const v1::Architecture& model) {
  std::map<std::string, Factors> factors;
  const std::vector<HuggingFaceTensor> tensors = peft_tensors(model);
  std::map<std::string, ParameterSpec> a_by_module;
  for (const HuggingFaceTensor& tensor : tensors) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind(".lora_"));
    if (a_by_module.emplace(module, tensor.parts.front()).second)
      continue;  // a module's A comes before its B
    for (const ParameterSpec& b : tensor.parts)
      factors[b.name.substr(0, b.name.rfind('.')) + ".weight"] = {a_by_module.at(module), b};
  }
  return factors;
}

std::vector<float> read_box(const TensorSource& source, const ParameterSpec& tensor, const Box& box) {
  std::vector<float> values(box.elements());
  source(tensor, box, values.data());
  return values;
}

// row += scale · b·a, where b is one row of B. The update is summed apart, since it is far smaller than the
// weights.
void add_update(std::span<const float> b, const float* a, float scale, std::span<float> row) {
  std::vector<float> update(row.size());
  float* sums = update.data();
  for (const float factor : b) {
#pragma omp simd
    for (size_t col = 0; col < row.size(); ++col) sums[col] += factor * a[col];
    a += row.size();
  }
#pragma omp simd
  for (size_t col = 0; col < row.size(); ++col) row[col] += scale * sums[col];
}

}  // namespace

BaseWeights open_base(const fs::path& folder, const v1::Architecture& model, int64_t seed, int threads) {
  if (folder.empty()) return {random_weights(seed, threads), static_cast<uint64_t>(seed)};
  const auto weights = std::make_shared<const PretrainedWeights>(folder, model);
  return {std::bind_front(&PretrainedWeights::read, weights), weights->fingerprint()};
}

BaseWeights open_base_of(const RunIdentity& run, const fs::path& folder, const v1::Architecture& model,
                         int threads) {
  if (run.initial_weights.empty() && folder.empty()) return open_base({}, model, run.seed, threads);
  if (!has_pretrained_weights(folder)) {
    throw InputError("a LoRA run saves only its adapter, and the base model is not in {}; put it back",
                     folder.string());
  }
  BaseWeights base = open_base(folder, model, run.seed, threads);
  if (to_hex(base.fingerprint) != run.initial_weights)
    throw InputError("the weights in {} are not those that the adapter was trained on; put those back",
                     folder.string());
  return base;
}

SavedAdapter open_adapter(const fs::path& folder, const v1::Architecture& model) {
  if (!is_checkpoint(folder)) {
    const auto adapter = std::make_shared<const PeftAdapter>(folder, model);
    return {adapter->lora(), std::bind_front(&PeftAdapter::read, adapter), adapter->fingerprint(),
            adapter->dropout()};
  }
  const auto checkpoint = std::make_shared<const CheckpointReader>(folder);
  const Manifest& manifest = checkpoint->manifest();
  if (!is_lora_run(manifest.settings))
    throw InputError("{} is a checkpoint of a whole model, and has no adapter", folder.string());
  return {.lora = recorded_lora(manifest.settings),
          .read = std::bind_front(&CheckpointReader::read_weights, checkpoint),
          .fingerprint = checksum(to_text(manifest)),
          .run = manifest.identity};
}

TensorSource merged_weights(const v1::Architecture& model, TensorSource base, TensorSource adapter,
                            int threads) {
  return [factors = factors_of(model), scale = static_cast<float>(model.adapters().scale()),
          base = std::move(base), adapter = std::move(adapter),
          threads](const ParameterSpec& tensor, const Box& box, float* out) {
    base(tensor, box, out);
    const auto found = factors.find(tensor.name);
    if (found == factors.end()) return;
    const int64_t rank = found->second.a.rows;
    const std::vector<float> a = read_box(adapter, found->second.a, {{0, rank}, box.cols});
    const std::vector<float> b = read_box(adapter, found->second.b, {box.rows, {0, rank}});
    for_each_in_parallel(ceil_div(box.rows.size(), kRowsPerTask), threads,
                         [&](int64_t index, int /*thread*/) {
                           const Range rows = chunk(box.rows.size(), kRowsPerTask, index);
                           for (int64_t row = rows.begin; row < rows.end; ++row)
                             add_update(std::span(b).subspan(row * rank, rank), a.data(), scale,
                                        std::span(out + row * box.cols.size(), box.cols.size()));
                         });
  };
}

}  // namespace tlcoord
