#pragma once

#include "common/weights/shards.h"

namespace tlcoord {

using ModelFiles = std::map<std::string, std::string>;  // content by name

std::string shard_name(int rank);

std::vector<Manifest::Entry> write_model_files(const fs::path& checkpoint, const ModelFiles& files);

// A checkpoint's folder, checked against its manifest. A failure is a DamagedCheckpoint.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  const Manifest& manifest() const { return manifest_; }
  const ModelFiles& model_files() const { return model_files_; }
  const v1::Architecture& architecture() const { return architecture_; }
  const ShardSet& shards() const { return shards_; }

 private:
  Manifest manifest_;
  ModelFiles model_files_;
  v1::Architecture architecture_;
  ShardSet shards_;
};

}  // namespace tlcoord
