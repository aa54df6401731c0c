#include "common/data/checked_file.h"

#include <sys/stat.h>

#include <cstring>
#include <thread>

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/time.h"

namespace tlcoord {
namespace {

constexpr double kSecondsUntilSettled = 2;
constexpr Milliseconds kLookPeriod{20};

}  // namespace

uint64_t change_stamp(const fs::path& path) {
  if (!path_exists(path)) return 0;
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 && errno != ENOENT) throw FileError("look up", path, errno);
  const std::array<int64_t, 6> parts = {static_cast<int64_t>(status.st_ino),
                                        status.st_size,
                                        status.st_mtim.tv_sec,
                                        status.st_mtim.tv_nsec,
                                        status.st_ctim.tv_sec,
                                        status.st_ctim.tv_nsec};
  return checksum(bytes_of(parts.data(), parts.size()));
}

CheckedFile::CheckedFile(fs::path path, int64_t size, std::string_view checksums,
                         std::shared_ptr<const void> holder, std::shared_ptr<BlockCache> cache)
    : path_(std::move(path)),
      size_(size),
      checksums_(checksums),
      holder_(std::move(holder)),
      cache_(std::move(cache)),
      stays_open_(cache_->descriptors_left-- > 0) {
  TL_ASSERT(checksums_.size() == ceil_div(size_, kCheckedBlockBytes) * sizeof(uint64_t));
}

void CheckedFile::read(int64_t offset, std::span<char> out) const {
  TL_ASSERT(offset >= 0 && offset + std::ssize(out) <= size_);
  while (!out.empty()) {
    const size_t copied =
        block(offset / kCheckedBlockBytes).copy(out.data(), out.size(), offset % kCheckedBlockBytes);
    offset += static_cast<int64_t>(copied);
    out = out.subspan(copied);
  }
}

std::string CheckedFile::read_unchecked(int64_t index) const {
  try {
    if (!file_) file_ = File::open_to_read(path_);
    const Range part = chunk(size_, kCheckedBlockBytes, index);
    std::string bytes = file_->read_at(part.begin, part.size());
    if (!stays_open_) file_.reset();
    return bytes;
  } catch (const FileError& error) {
    if (error.code() != ENOENT && error.code() != ESTALE) throw;
    return "";
  }
}

const std::string& CheckedFile::block(int64_t index) const {
  uint64_t expected = 0;
  std::memcpy(&expected, &checksums_[index * sizeof expected], sizeof expected);
  BlockCache::Block& cached = cache_->blocks[expected % cache_->blocks.size()];
  uint64_t stamp = 0;
  for (Time changed_at = Clock::now(); cached.checksum != expected;) {
    cached.bytes = read_unchecked(index);
    cached.checksum = checksum(cached.bytes);
    if (cached.checksum == expected) break;
    if (const uint64_t now = change_stamp(path_); std::exchange(stamp, now) != now) changed_at = Clock::now();
    if (seconds_since(changed_at) > kSecondsUntilSettled) {
      throw InputError(
          "{} has changed since the job was submitted, or {} has another copy of it; restore it to resume, "
          "or set train.on_data_change to continue",
          path_.string(), host_name());
    }
    file_.reset();
    std::this_thread::sleep_for(kLookPeriod);
  }
  return cached.bytes;
}

}  // namespace tlcoord
