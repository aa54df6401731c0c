#include "worker/channel/link_check.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace tlcoord {
namespace {

constexpr int64_t kEchoBytes = 1 << 20;
constexpr int kMostRounds = 8;
constexpr double kSecondsForRounds = 1;

}  // namespace

v1::LinkCheck check_link(const v1::SnapshotHolder& peer, const std::string& key) {
  v1::LinkCheck result;
  result.set_peer(peer.node());
  std::vector<uint64_t> words(kEchoBytes / sizeof(uint64_t));
  for (size_t index = 0; index < words.size(); ++index) words[index] = scramble(index);
  const std::string_view sent = bytes_of(words.data(), words.size());
  v1::SnapshotRequest request;
  request.set_is_echo(true);
  request.set_end(kEchoBytes);
  try {
    SecureStream stream(HostPort::parse(peer.address(), "its address"), kLinkCheckName, key);
    std::string received(kEchoBytes, '\0');
    const Time start = Clock::now();
    for (int round = 0; round < kMostRounds && seconds_since(start) < kSecondsForRounds; ++round) {
      const Time sent_at = Clock::now();
      stream.send(request);
      stream.send(sent);
      stream.receive(received.data(), kEchoBytes);
      if (received != sent) throw Error("the data came back changed");
      result.set_bytes_per_second(
          std::max(result.bytes_per_second(), 2 * kEchoBytes / seconds_since(sent_at)));
    }
  } catch (const Error& error) {
    result.set_fault(one_line(fmt::format("{} ({})", error.what(), peer.address())));
  }
  return result;
}

void echo(const v1::SnapshotRequest& request, SecureStream& stream) {
  if (request.end() < 1 || request.end() > kEchoBytes) throw Error("an echo has 1 to {} bytes", kEchoBytes);
  std::string bytes(request.end(), '\0');
  stream.receive(bytes.data(), request.end());
  stream.send(bytes);
}

}  // namespace tlcoord
