#pragma once

#include <functional>
#include <map>
#include <memory>

#include "common/plan/ownership.h"
#include "common/weights/manifest.h"
#include "common/weights/safetensors.h"

// A shard holds boxes of logical tensors. Checkpoints and snapshots both consist of shards.
namespace tlcoord {

// Gives the values of a run of the arena.
using ArenaSource = std::function<void(Role role, Range span, float* out)>;

// Writes what is `owned` over whatever `file` holds. Returns the checksum of the header, which holds those of
// the tensors.
uint64_t write_shard(File& file, const Ownership& owned, const ArenaSource& source,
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
  // It skips the stored parts of `box` that are not wanted.
  void read(const std::string& name, Role role, const Box& box, float* out,
            const std::function<bool(const Box&)>& is_wanted = {}) const;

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
