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

void OutputRelay::pump() {
  std::array<char, 65536> buffer;
  for (ssize_t moved = 0; is_open() && moved < kPipeBytes;) {
    const ssize_t count = read(read_end_.get(), buffer.data(), buffer.size());
    if (count == 0) read_end_ = Descriptor();
    // On a full disk the output is lost, and the program goes on.
    if (count <= 0 || write(log_, buffer.data(), count) < 0) break;
    moved += count;
  }
  trim_log(log_);
}

}  // namespace tlcoord
