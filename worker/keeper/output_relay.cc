#include "worker/keeper/output_relay.h"

#include <unistd.h>

#include <array>

#include "common/base/log_file.h"

namespace tlcoord {
namespace {

constexpr int kPipeBytes = 1 << 20;

}  // namespace

OutputRelay::OutputRelay(int log) : log_(log) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", errno_text());
  read_end_ = Descriptor(ends[0]);
  write_end_ = Descriptor(ends[1]);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  fcntl(ends[0], F_SETPIPE_SZ, kPipeBytes);
}

size_t OutputRelay::append(std::string_view bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = write(log_, &bytes[done], bytes.size() - done);
    if (count < 0) {
      problem_ = errno_text();
      return done;
    }
    done += count;
  }
  return bytes.size();
}

void OutputRelay::store(std::string_view bytes) {
  if (unmarked_bytes_ > 0) {
    const std::string mark =
        fmt::format("\n[tlcoord: {} bytes of output are missing here: {}]\n", unmarked_bytes_, problem_);
    if (append(mark) == mark.size()) unmarked_bytes_ = 0;
  }
  unmarked_bytes_ += static_cast<int64_t>(bytes.size() - (unmarked_bytes_ == 0 ? append(bytes) : 0));
}

void OutputRelay::pump() {
  std::array<char, 65536> buffer;
  for (ssize_t moved = 0; is_open() && moved < kPipeBytes;) {
    const ssize_t count = read(read_end_.get(), buffer.data(), buffer.size());
    if (count == 0) read_end_ = Descriptor();
    if (count <= 0) break;
    store({buffer.data(), static_cast<size_t>(count)});
    moved += count;
  }
  trim_log(log_);
}

}  // namespace tlcoord
