#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>

#include "common/plan/pieces.h"
#include "common/weights/manifest.h"
#include "common/weights/safetensors.h"

// A shard holds boxes of logical tensors. Checkpoints and snapshots both consist of shards.
namespace tlcoord {

// What is kept of each logical tensor.
enum class Role { kWeight, kFirstMoment, kSecondMoment };
inline constexpr std::array kRoles = {Role::kWeight, Role::kFirstMoment, Role::kSecondMoment};

// Gives some of a piece's values.
using PieceSource = std::function<void(const Piece& piece, Role role, Range elements, float* out)>;

// Writes the pieces that `layout` owns over whatever `file` holds. Returns the checksum of the header, which
// holds those of the tensors.
uint64_t write_shard(File& file, const ParameterLayout& layout, const PieceSource& source,
                     SafetensorsMetadata metadata = {});

// A shard's bytes, wherever they are.
class ShardSource {
 public:
  virtual ~ShardSource() = default;

  virtual std::string name() const = 0;
  virtual int64_t size() const = 0;
  virtual std::string_view read(Range part) = 0;  // valid until the next call
};

std::unique_ptr<ShardSource> map_shard(const File& file);

// Reads any box of any tensor, whatever layout wrote the shards. Every byte is checked against its checksum
// before use, and a failure is a DamagedCheckpoint.
class ShardSet {
 public:
  explicit ShardSet(std::string name) : name_(std::move(name)) {}

  SafetensorsIndex add(std::unique_ptr<ShardSource> shard);
  void read(const LogicalTensor& tensor, Role role, const Box& box, float* out) const;

 private:
  struct Stored {
    ShardSource* shard;
    Range extent;
    Box box;
    std::string checksum;
  };

  std::string name_;
  std::vector<std::unique_ptr<ShardSource>> shards_;
  std::multimap<std::string, Stored> stored_;
};

}  // namespace tlcoord
