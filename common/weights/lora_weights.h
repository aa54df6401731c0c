#pragma once

#include <optional>

#include "common/weights/manifest.h"
#include "common/weights/tensor_source.h"
#include "proto/forward.h"
#include "proto/job/lora.proto.h"

// The two halves of a model with adapters, wherever each is stored, and their sum.
namespace tlcoord {

// A model's own weights.
struct BaseWeights {
  TensorSource read;
  uint64_t fingerprint = 0;
};

// Those of a Hugging Face folder. If `folder` is empty, they are random.
BaseWeights open_base(const fs::path& folder, const v1::Architecture& model, int64_t seed, int threads);
// The same for the model whose weights a LoRA run froze. Refuses other weights.
BaseWeights open_base_of(const RunIdentity& run, const fs::path& folder, const v1::Architecture& model,
                         int threads);

struct SavedAdapter {
  v1::Lora lora;
  TensorSource read;
  uint64_t fingerprint = 0;
  double dropout = 0;
  std::optional<RunIdentity> run{};  // of a checkpoint
};

// `folder` is PEFT's, or a checkpoint of a LoRA run.
SavedAdapter open_adapter(const fs::path& folder, const v1::Architecture& model);

// Gives W + scale · B·A for each weight that `model` adapts, and the base's values for the others.
TensorSource merged_weights(const v1::Architecture& model, TensorSource base, TensorSource adapter,
                            int threads);

}  // namespace tlcoord
