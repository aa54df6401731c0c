#pragma once

#include <functional>

#include "common/base/files.h"
#include "common/model/families/weight_names.h"
#include "common/weights/tensor_source.h"

// Writes the safetensors files of an export.
namespace tlcoord {

inline constexpr int64_t kDefaultMaxShardBytes = 5'000'000'000;

// Tensors to be written, and where their values come from.
struct ExportedTensors {
  std::vector<HuggingFaceTensor> tensors;
  std::string prefix;  // of the names that have one
  DType dtype = DType::kFloat32;
  TensorSource source;
  bool reads_in_bands = false;  // a checkpoint cannot: it checks a whole tensor at each read
};

// Replaces one file. `before_commit` may throw to prevent that.
void write_weight_file(const fs::path& path, const ExportedTensors& weights,
                       const std::function<void()>& before_commit);

// Replaces the weights in a model's folder with model.safetensors, or with shards and their index if they
// exceed `max_shard_bytes`. At every moment the folder has either all of the earlier weights or all of the
// new ones. Once it returns, no file of an earlier export's weights is left.
void write_model_weights(const fs::path& folder, const ExportedTensors& weights, int64_t max_shard_bytes,
                         const std::function<void()>& before_commit);

// Whether one of the above wrote this file.
bool is_our_export(const fs::path& path);

// The shards that exports wrote in this folder, whether or not its index names them.
std::vector<std::string> exported_shards(const fs::path& folder);

}  // namespace tlcoord
