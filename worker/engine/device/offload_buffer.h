#pragma once

#include <optional>

#include "common/base/files.h"
#include "worker/engine/device/cpu/streams.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// Zeroed bytes off the device: in host memory, or in a file that has no name and so goes with the process.
class OffloadBuffer {
 public:
  OffloadBuffer(Device& device, int64_t bytes, bool is_on_disk);

  // Each copy starts after the kernels so far, and runs beside later ones. No kernel may change `from` or use
  // `to` before `await`.
  void put(Tensor from, int64_t offset);
  void get(int64_t offset, Tensor to);
  // Later kernels wait for all copies so far.
  void await();
  // For any thread, while no `put` is pending.
  void write(int64_t offset, std::string_view bytes);
  void read(Range bytes, void* out) const;

 private:
  Device& device_;
  std::shared_ptr<std::byte> memory_;
  std::optional<File> file_;
  std::shared_ptr<std::byte> staging_;  // pinned
  std::unique_ptr<Uploader> uploader_;
  std::optional<ThreadStream> disk_stream_;  // last, since its thread uses the rest
};

}  // namespace tlcoord
