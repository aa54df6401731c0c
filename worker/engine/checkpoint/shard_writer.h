#pragma once

#include "common/base/notify.h"
#include "worker/engine/optim/model_state.h"

namespace tlcoord {

// Writes a rank's part of the training state as a shard. One thread at a time may use it.
//
// A file in memory can be pinned. A GPU then copies the whole state straight into it at the speed of PCIe,
// and the checksums follow while training goes on. Any other file is written a block at a time.
class ShardWriter {
 public:
  struct Hooks {
    // Called once the state has been read, and so may change again.
    std::function<void()> copied = [] {};
    // Sees every value that is written, from several threads at once. It may throw.
    std::function<void(const ShardLayout::Entry&, std::span<const float>)> inspect = [](auto&, auto) {};
    std::stop_token abort{};  // makes the write throw a PeerError
  };

  ShardWriter(Device& device, bool is_gpu, const ModelState& state, ShardLayout layout, int threads);
  ~ShardWriter();
  ShardWriter(ShardWriter&&) = default;

  // Gives the file its full size and pins it, for as long as this writer lives. That takes about a second a
  // gigabyte, once. A CPU gains nothing from it, and does nothing. A refusal is only a notice.
  void pin(const File& in_memory, const Notify& notify);

  // Replaces what `file` holds. Returns the shard's checksum.
  uint64_t write(File& file, const SafetensorsMetadata& metadata, const Hooks& hooks);

 private:
  struct PinnedFile {
    std::shared_ptr<std::byte> mapping;
    std::shared_ptr<void> pin;
  };

  // Both return the entries' checksums.
  std::vector<uint64_t> write_at_once(std::byte* mapping, const Hooks& hooks);
  std::vector<uint64_t> write_in_blocks(File& file, const Hooks& hooks);

  Device& device_;
  bool is_gpu_;
  const ModelState& state_;
  ShardLayout layout_;
  int threads_;
  int64_t block_bytes_;
  std::shared_ptr<std::byte> block_;
  std::map<int, PinnedFile> pinned_;  // by descriptor
};

}  // namespace tlcoord
