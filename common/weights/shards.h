#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "common/plan/ownership.h"
#include "common/weights/manifest.h"
#include "common/weights/safetensors.h"

// A shard holds boxes of logical tensors. Checkpoints and snapshots both consist of shards.
namespace tlcoord {

// Where a rank's boxes lie in its shard. That stays the same from one save to the next, so a device can copy
// straight to those places, and the header is filled in afterwards.
class ShardLayout {
 public:
  struct Entry {
    Role role;
    OwnedBox owned;
    int64_t file_offset = 0;
  };

  // No later metadata may be longer than `longest_metadata`.
  ShardLayout(const Ownership& owned, const SafetensorsMetadata& longest_metadata);

  const std::vector<Entry>& entries() const { return entries_; }  // in the file's order, without gaps
  int64_t prefix_bytes() const { return prefix_bytes_; }
  int64_t file_bytes() const { return file_bytes_; }
  // The file up to its first entry, given each entry's checksum.
  std::string prefix(SafetensorsMetadata metadata, const std::vector<uint64_t>& checksums) const;

 private:
  std::vector<Entry> entries_;
  std::vector<SafetensorsEntry> tensors_;
  int64_t prefix_bytes_ = 0;
  int64_t file_bytes_ = 0;
};

// What a manifest records of a shard: the checksum of its header, which holds those of the tensors.
uint64_t shard_checksum(std::string_view prefix);

// The checksum that a shard's header gives for one of its tensors, in hex.
std::string stated_checksum(const SafetensorsIndex& shard, const std::string& tensor);

// A shard's bytes, wherever they are. Several threads may read at once.
class ShardSource {
 public:
  // Small enough to stay in a core's cache between its checksum and its copy.
  static constexpr int64_t kBlockBytes = 512 << 10;
  using Consume = std::function<void(std::string_view block)>;

  virtual ~ShardSource() = default;

  virtual std::string name() const = 0;
  virtual int64_t size() const = 0;
  SafetensorsIndex read_index();
  // Hands over `part` in order, in blocks of kBlockBytes and then the remainder.
  virtual void read(Range part, const Consume& consume) = 0;
};

std::unique_ptr<ShardSource> map_shard(const File& file);

// Reads any box of any tensor, whatever layout wrote the shards, and from several threads at once. Values are
// checked against their checksum in the same pass that delivers them. So after a DamagedCheckpoint, discard
// what was delivered.
class ShardSet {
 public:
  // `first` counts the elements of the box that was asked for, row by row.
  using Consume = std::function<void(int64_t first, std::span<const float> values)>;
  using Filter = std::function<bool(const Box&)>;

  explicit ShardSet(std::string name) : name_(std::move(name)) {}

  SafetensorsIndex add(std::unique_ptr<ShardSource> shard);

  // Stored parts of `box` that are not wanted are not read. They are left out, or delivered as zeros.
  void read(const std::string& name, Role role, const Box& box, const Consume& consume,
            const Filter& is_wanted = {}) const;
  void read(const std::string& name, Role role, const Box& box, float* out) const;

 private:
  struct Stored {
    std::string key;
    ShardSource* shard;
    Range extent;
    Box box;
    std::string checksum;
  };

  static void read_shared_part(const Stored& stored, const Box& box, const Consume& consume);

  std::string name_;
  std::vector<std::unique_ptr<ShardSource>> shards_;
  std::multimap<std::string, Stored> stored_;
};

}  // namespace tlcoord
