#pragma once

#include "common/weights/shards.h"
#include "proto/model.proto.h"

namespace tlcoord {

using ModelFiles = std::map<std::string, std::string>;  // content by path within a model's folder

std::string shard_name(int rank);

// Completes the draft that has the manifest's shards, and commits it. `before_commit` may throw to prevent
// that. Returns the checkpoint's folder.
fs::path commit_checkpoint(const fs::path& checkpoints, Manifest manifest, const ModelFiles& files,
                           const std::function<void()>& before_commit);

bool is_checkpoint(const fs::path& folder);

bool all_finite(std::span<const float> values);

// A checkpoint's folder, checked against its manifest. A failure is a DamagedCheckpoint.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  const Manifest& manifest() const { return manifest_; }
  const ModelFiles& model_files() const { return model_files_; }
  // With a LoRA run's adapters, which are then all that the shards hold.
  const v1::Architecture& architecture() const { return architecture_; }
  const ShardSet& shards() const { return shards_; }
  // A TensorSource.
  void read_weights(const ParameterSpec& tensor, const Box& box, float* out) const {
    shards_.read(tensor.name, Role::kWeight, box, out);
  }

 private:
  Manifest manifest_;
  ModelFiles model_files_;
  v1::Architecture architecture_;
  ShardSet shards_;
};

}  // namespace tlcoord
