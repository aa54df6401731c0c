#include "worker/engine/device/offload_buffer.h"

#include <cstdlib>
#include <cstring>

#include <unistd.h>

namespace tlcoord {
namespace {

constexpr int64_t kBytesAtOnce = 1 << 20;

// /tmp is often memory.
File make_scratch_file(int64_t bytes) {
  const char* chosen = std::getenv("TMPDIR");
  const fs::path folder = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
  std::string name = folder / "tlrank-XXXXXX";
  Descriptor descriptor(mkostemp(name.data(), O_CLOEXEC));
  const int code =
      descriptor.is_open() && unlink(name.c_str()) == 0 ? posix_fallocate(descriptor.get(), 0, bytes) : errno;
  if (code != 0) {
    throw InputError("cannot keep {} in {}: {}; set env.TMPDIR to a local folder with room",
                     format_size(bytes), folder.string(), std::generic_category().message(code));
  }
  return File::adopt(std::move(descriptor), name);
}

template <typename Use>
void for_each_part(const Tensor& tensor, Use use) {
  const Tensor bytes{tensor.data, DType::kByte, 1, tensor.bytes()};
  for (int64_t index = 0; index < ceil_div(bytes.cols, kBytesAtOnce); ++index) {
    const Range part = chunk(bytes.cols, kBytesAtOnce, index);
    use(part.begin, bytes.flat(part));
  }
}

}  // namespace

OffloadBuffer::OffloadBuffer(Device& device, int64_t bytes, bool is_on_disk) : device_(device) {
  if (is_on_disk) {
    file_ = make_scratch_file(bytes);
    staging_ = device.allocate_on_host(kBytesAtOnce);
    uploader_ = device.make_uploader();
    disk_stream_.emplace();
  } else {
    memory_ = device.allocate_on_host(bytes);
  }
}

void OffloadBuffer::put(Tensor from, int64_t offset) {
  if (memory_) return device_.offload(from, memory_.get() + offset);
  device_.compute_stream().synchronize();
  disk_stream_->run_on_host([=, this] {
    for_each_part(from, [&](int64_t at, const Tensor& part) {
      device_.download_aside({{part, staging_.get()}});
      file_->write_at(offset + at, bytes_of(staging_.get(), part.bytes()));
    });
  });
}

void OffloadBuffer::get(int64_t offset, Tensor to) {
  if (memory_) return device_.fetch(memory_.get() + offset, to);
  device_.compute_stream().synchronize();
  disk_stream_->run_on_host([=, this] {
    for_each_part(to, [&](int64_t at, const Tensor& part) {
      uploader_->upload(file_->read_at(offset + at, part.bytes()).data(), part);
    });
    uploader_->finish();
  });
}

void OffloadBuffer::await() {
  if (memory_) return device_.await_offload();
  disk_stream_->synchronize();
}

void OffloadBuffer::write(int64_t offset, std::string_view bytes) {
  if (file_) return file_->write_at(offset, bytes);
  std::memcpy(memory_.get() + offset, bytes.data(), bytes.size());
}

void OffloadBuffer::read(Range bytes, void* out) const {
  if (memory_) {
    std::memcpy(out, memory_.get() + bytes.begin, bytes.size());
  } else {
    for (int64_t at = 0; at < bytes.size(); at += kBytesAtOnce) {
      const std::string part = file_->read_at(bytes.begin + at, std::min(kBytesAtOnce, bytes.size() - at));
      part.copy(static_cast<char*>(out) + at, part.size());
    }
  }
}

}  // namespace tlcoord
