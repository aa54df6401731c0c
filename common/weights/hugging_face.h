#pragma once

#include <deque>
#include <map>
#include <set>

#include "common/model/families/weight_names.h"
#include "common/weights/safetensors.h"
#include "common/weights/tensor_source.h"

namespace tlcoord {

inline constexpr const char* kWeightsName = "model.safetensors";
inline constexpr const char* kWeightsIndexName = "model.safetensors.index.json";

// The weights in a Hugging Face folder, read as logical tensors.
class PretrainedWeights {
 public:
  // Refuses a folder whose tensors are not exactly those of `model`.
  PretrainedWeights(const fs::path& folder, const v1::Architecture& model);

  void read(const ParameterSpec& parameter, const Box& box, float* out) const;
  uint64_t fingerprint() const;
  // bf16 or fp16 if all matrices have that type, and otherwise fp32.
  DType dtype() const;

 private:
  struct Entry {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
  };
  using Entries = std::map<std::string, Entry>;  // by name, without the family's prefix
  // Where a logical tensor's elements are within a stored one.
  struct Place {
    Entry entry;
    int64_t first;
    int64_t row_stride;
    int64_t col_stride;
  };

  static void merge_tied_head(const fs::path& folder, const std::string& embedding_name, Entries& entries);
  // Checks the tensor, and adds its parts to `places_`. Returns the name of its entry.
  const std::string& take(const fs::path& folder, const HuggingFaceTensor& wanted, const Entries& entries);

  std::deque<SafetensorsFile> files_;
  std::map<std::string, Place> places_;  // by logical name
  std::set<std::string> dtypes_of_matrices_;
};

// The files that Transformers would load the weights from.
std::set<std::string> weight_files(const fs::path& folder);

// Whether all of those are there.
bool has_pretrained_weights(const fs::path& folder);

}  // namespace tlcoord
