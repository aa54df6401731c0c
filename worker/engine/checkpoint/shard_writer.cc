#include "worker/engine/checkpoint/shard_writer.h"

#include <sys/mman.h>

#include <thread>
#include "common/base/hash.h"
#include "common/base/parallel.h"

namespace tlcoord {
namespace {

constexpr int64_t kBlockBytesOnCpu = 256 << 10;  // stays in the cache from the copy to the write
constexpr int64_t kBlockBytesOnGpu = 16 << 20;   // worth a wait for the device

// All of its pages are made here, so that the driver does not hold up kernel launches to make them.
std::shared_ptr<std::byte> map_to_write(const File& file, int64_t bytes) {
  if (fallocate(file.fd(), 0, 0, bytes) != 0) throw FileError("write", file.path(), errno);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file.fd(), 0);
  if (data == MAP_FAILED) throw FileError("map", file.path(), errno);
  return {static_cast<std::byte*>(data), [bytes](std::byte* mapping) { munmap(mapping, bytes); }};
}

}  // namespace

ShardWriter::ShardWriter(Device& device, bool is_gpu, const ModelState& state, ShardLayout layout,
                         int threads)
    : device_(device),
      is_gpu_(is_gpu),
      state_(state),
      layout_(std::move(layout)),
      threads_(threads),
      block_bytes_(is_gpu ? kBlockBytesOnGpu : kBlockBytesOnCpu),
      block_(device.allocate_on_host(block_bytes_)) {}

// Unpinning gigabytes takes seconds, which a survivor's next attempt need not wait for.
ShardWriter::~ShardWriter() {
  if (!pinned_.empty()) std::thread([files = std::move(pinned_)] {}).detach();
}

void ShardWriter::pin(const File& in_memory, const Notify& notify) {
  if (!is_gpu_ || pinned_.contains(in_memory.fd())) return;
  try {
    PinnedFile pinned{map_to_write(in_memory, layout_.file_bytes())};
    pinned.pin = device_.pin(std::span(pinned.mapping.get(), layout_.file_bytes()));
    pinned_.emplace(in_memory.fd(), std::move(pinned));
  } catch (const Error& error) {
    notify(
        fmt::format("warning: snapshots and checkpoints will hold up training for longer: {}", error.what()));
  }
}

uint64_t ShardWriter::write(File& file, const SafetensorsMetadata& metadata, const Hooks& hooks) {
  const auto pinned = pinned_.find(file.fd());
  const std::string prefix =
      layout_.prefix(metadata, pinned != pinned_.end() ? write_at_once(pinned->second.mapping.get(), hooks)
                                                       : write_in_blocks(file, hooks));
  file.write_at(0, prefix);
  TL_ASSERT(file.size() == layout_.file_bytes());
  return shard_checksum(prefix);
}

std::vector<uint64_t> ShardWriter::write_at_once(std::byte* mapping, const Hooks& hooks) {
  const std::vector<ShardLayout::Entry>& entries = layout_.entries();
  std::vector<StateCopy> copies;
  for (const ShardLayout::Entry& entry : entries)
    copies.push_back({entry.role, entry.owned.span(), reinterpret_cast<float*>(mapping + entry.file_offset)});
  state_.read(copies);
  hooks.copied();

  std::vector<uint64_t> checksums(entries.size());
  for_each_in_parallel(std::ssize(entries), threads_, [&](int64_t index, int /*thread*/) {
    throw_if_aborted(hooks.abort);
    const std::span<const float> values(copies[index].to, copies[index].span.size());
    hooks.inspect(entries[index], values);
    checksums[index] = checksum(bytes_of(values.data(), values.size()));
  });
  return checksums;
}

std::vector<uint64_t> ShardWriter::write_in_blocks(File& file, const Hooks& hooks) {
  const std::vector<ShardLayout::Entry>& entries = layout_.entries();
  auto* const block = reinterpret_cast<float*>(block_.get());
  std::vector<uint64_t> checksums;
  RunningChecksum sum;
  size_t next = 0;  // the first entry that is not wholly in an earlier block
  for (int64_t begin = layout_.prefix_bytes(); begin < layout_.file_bytes(); begin += block_bytes_) {
    throw_if_aborted(hooks.abort);
    const Range in_file{begin, std::min(begin + block_bytes_, layout_.file_bytes())};
    std::vector<StateCopy> copies;
    for (size_t index = next; index < entries.size() && entries[index].file_offset < in_file.end; ++index) {
      const ShardLayout::Entry& entry = entries[index];
      const int64_t at_block = entry.owned.offset + (in_file.begin - entry.file_offset) / kFloatBytes;
      const Range span = intersect(entry.owned.span(), {at_block, at_block + in_file.size() / kFloatBytes});
      copies.push_back({entry.role, span, block + (span.begin - at_block)});
    }
    state_.read(copies);
    for (const StateCopy& copy : copies) {
      hooks.inspect(entries[next], std::span(copy.to, copy.span.size()));
      sum.add(bytes_of(copy.to, copy.span.size()));
      if (copy.span.end < entries[next].owned.span().end) break;
      checksums.push_back(std::exchange(sum, {}).value());
      ++next;
    }
    file.write_at(begin, bytes_of(block_.get(), in_file.size()));
  }
  hooks.copied();
  return checksums;
}

}  // namespace tlcoord
