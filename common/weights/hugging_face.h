#pragma once

#include <deque>
#include <functional>
#include <map>

#include "common/plan/tensors.h"
#include "common/weights/safetensors.h"

namespace tlcoord {

// Fills `out`, row by row, with a box of a logical tensor.
using TensorSource = std::function<void(const LogicalTensor& tensor, const Box& box, float* out)>;

// The weights in a Hugging Face folder, read as logical tensors.
class PretrainedWeights {
 public:
  // Refuses a folder whose tensors are not exactly those of `model`.
  PretrainedWeights(const fs::path& folder, const v1::Architecture& model);

  void read(const LogicalTensor& tensor, const Box& box, float* out) const;
  uint64_t fingerprint() const;

 private:
  void merge_tied_head(const fs::path& folder);
  void check_against_model(const fs::path& folder) const;

  struct Entry {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
  };
  v1::Architecture model_;
  std::deque<SafetensorsFile> files_;
  std::map<std::string, Entry> entries_;  // by name, without "transformer." or "model."
};

// Whether all files of the weights are there.
bool has_pretrained_weights(const fs::path& folder);

// Whether write_pretrained_weights wrote this file.
bool is_our_export(const fs::path& path);

// Writes the model.safetensors that Transformers loads, one tensor at a time.
void write_pretrained_weights(const fs::path& path, const v1::Architecture& model,
                              const TensorSource& source);

}  // namespace tlcoord
