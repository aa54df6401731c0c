#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <span>

#include "common/plan/pieces.h"
#include "common/weights/manifest.h"
#include "common/weights/safetensors.h"

namespace tlcoord {

// What a checkpoint holds of each logical tensor.
enum class Role { kWeight, kFirstMoment, kSecondMoment };
inline constexpr std::array kRoles = {Role::kWeight, Role::kFirstMoment, Role::kSecondMoment};

using ModelFiles = std::map<std::string, std::string>;  // content by name

// Returns a piece's values in host memory, valid until the next call.
using PieceSource = std::function<std::span<const float>(const Piece& piece, Role role)>;

std::string shard_name(int rank);

// Writes and syncs the pieces that `layout` owns.
Manifest::Entry write_shard(const fs::path& checkpoint, int rank, const ParameterLayout& layout,
                            const PieceSource& source);

std::vector<Manifest::Entry> write_model_files(const fs::path& checkpoint, const ModelFiles& files);

// Reads any box of any tensor, whatever layout wrote it. Every byte is checked against its checksum
// before use, and a failure is a DamagedCheckpoint.
class CheckpointReader {
 public:
  explicit CheckpointReader(const fs::path& checkpoint);

  const Manifest& manifest() const { return manifest_; }
  const ModelFiles& model_files() const { return model_files_; }
  const v1::Architecture& architecture() const { return architecture_; }

  void read(const LogicalTensor& tensor, Role role, const Box& box, float* out) const;

 private:
  struct Stored {
    const SafetensorsFile* shard;
    const StoredTensor* tensor;
    Box box;
    std::string checksum;
  };

  void index(const SafetensorsFile& shard);

  fs::path folder_;
  Manifest manifest_;
  ModelFiles model_files_;
  v1::Architecture architecture_;
  std::deque<SafetensorsFile> shards_;
  std::multimap<std::string, Stored> stored_;
};

}  // namespace tlcoord
