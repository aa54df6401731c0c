#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "common/base/files.h"

namespace tlcoord {

inline constexpr int64_t kCheckedBlockBytes = 16 << 10;

// Differs after any change to the file, or if another takes its place. 0 if there is none.
uint64_t change_stamp(const fs::path& path);

// What one job's files share: the blocks that were read last, and the descriptors that they may keep open.
struct BlockCache {
  struct Block {
    uint64_t checksum = 0;
    std::string bytes;
  };

  std::array<Block, 256> blocks;
  int descriptors_left = 256;
};

// A file that gives only the bytes that it had when its blocks' checksums were taken. It is read and not
// mapped, since a user may overwrite or shorten it at any time. For one thread at a time.
class CheckedFile {
 public:
  // `checksums` has a uint64 for each block, and `holder` keeps those alive.
  CheckedFile(fs::path path, int64_t size, std::string_view checksums, std::shared_ptr<const void> holder,
              std::shared_ptr<BlockCache> cache);

  int64_t size() const { return size_; }

  // Waits while the file is being written, since the same bytes may be on their way. Throws an InputError if
  // they do not come.
  void read(int64_t offset, std::span<char> out) const;

 private:
  const std::string& block(int64_t index) const;
  std::string read_unchecked(int64_t index) const;

  fs::path path_;
  int64_t size_;
  std::string_view checksums_;
  std::shared_ptr<const void> holder_;
  std::shared_ptr<BlockCache> cache_;
  bool stays_open_;
  mutable std::optional<File> file_;
};

}  // namespace tlcoord
