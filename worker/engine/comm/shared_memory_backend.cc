// Each two members have a ring of bytes in either direction, and a socket. A member that has waited too long
// to go on spinning sleeps on the socket, which also tells it at once if its peer has died.

#include "worker/engine/comm/shared_memory_backend.h"

#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstring>

#include "common/base/host.h"
#include "worker/engine/comm/host_communicator.h"
#include "worker/engine/comm/neighbours.h"

namespace tlcoord {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr int64_t kHeaderBytes = 4096;
constexpr int64_t kSliceBytes = 32 << 10;  // after which the other end may start
constexpr int64_t kBytesInCache = 512 << 10;
constexpr int kLooksBeforeYielding = 200;

// What one of the two tells the other. Counts are of bytes since the start.
struct End {
  alignas(2 * kCacheLine) std::atomic<int64_t> written;
  alignas(2 * kCacheLine) std::atomic<int64_t> read;
  alignas(2 * kCacheLine) std::atomic<bool> is_asleep;
};

// Up to 32 members, each has 2 MiB of rings at most. Past that it has two slices for each peer.
int64_t ring_bytes(size_t members) {
  return std::max<int64_t>(2 * kSliceBytes, std::bit_floor((2U << 20) / members));
}

class Link {
 public:
  Link(Neighbour neighbour, int64_t ring_bytes, bool is_first)
      : socket_(std::move(neighbour.socket)), ring_bytes_(ring_bytes) {
    void* const shared =
        mmap(nullptr, bytes_for(ring_bytes), PROT_READ | PROT_WRITE, MAP_SHARED, neighbour.memory.get(), 0);
    if (shared == MAP_FAILED) throw Error("cannot map shared memory: {}", errno_text());
    memory_ = static_cast<std::byte*>(shared);
    const int side = is_first ? 0 : 1;
    own_ = static_cast<End*>(shared) + side;
    other_ = static_cast<End*>(shared) + 1 - side;
    outgoing_ = memory_ + kHeaderBytes + side * ring_bytes;
    incoming_ = memory_ + kHeaderBytes + (1 - side) * ring_bytes;
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { munmap(memory_, bytes_for(ring_bytes_)); }

  static int64_t bytes_for(int64_t ring_bytes) { return kHeaderBytes + 2 * ring_bytes; }

  // Copies as much of a message's next slice as there is, or is room for, and returns how much. Messages
  // start on cache lines.
  int64_t move(bool is_send, std::byte* data, int64_t bytes) {
    std::atomic<int64_t>& count = is_send ? own_->written : own_->read;
    const int64_t done = count.load(std::memory_order_relaxed);
    const int64_t end = is_send ? other_->read + ring_bytes_ : other_->written.load();
    const int64_t at = done & (ring_bytes_ - 1);
    bytes = std::min({bytes, end - done, ring_bytes_ - at, kSliceBytes});
    if (bytes == 0) return 0;
    is_send ? std::memcpy(outgoing_ + at, data, bytes) : std::memcpy(data, incoming_ + at, bytes);
    count = done + round_up(bytes, kCacheLine);
    if (other_->is_asleep && other_->is_asleep.exchange(false))
      send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return bytes;
  }

  // After this, whatever the peer does makes the socket readable.
  pollfd fall_asleep() {
    own_->is_asleep = true;
    return {socket_.get(), POLLIN, 0};
  }

  void wake_up(bool is_readable) {
    own_->is_asleep = false;
    std::array<char, 64> rings{};
    if (is_readable && TEMP_FAILURE_RETRY(recv(socket_.get(), rings.data(), rings.size(), 0)) <= 0)
      has_ended_ = true;
  }

  bool has_ended() const { return has_ended_; }
  // For any thread. Wakes both ends, which then take each other for dead.
  void end() const { shutdown(socket_.get(), SHUT_RDWR); }

 private:
  Descriptor socket_;
  int64_t ring_bytes_;
  std::byte* memory_;
  End* own_;
  End* other_;
  std::byte* outgoing_;
  std::byte* incoming_;
  bool has_ended_ = false;
};

class SharedMemoryCommunicator final : public HostCommunicator {
 public:
  SharedMemoryCommunicator(const Endpoint& self, Store& store, const std::string& name,
                           const std::vector<int>& members, Clock::duration patience)
      : HostCommunicator(name, place_of(self.rank, members), static_cast<int>(members.size()), self.algorithm,
                         kBytesInCache),
        members_(members),
        timeout_(self.timeout),
        patience_(patience),
        abort_(self.abort),
        links_(members.size()),
        is_taken_(2 * members.size()) {
    const int64_t bytes = ring_bytes(members.size());
    std::vector<Neighbour> all = meet_neighbours(self, store, name, members, Link::bytes_for(bytes));
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) links_[peer].emplace(std::move(all[peer]), bytes, rank() < peer);
    }
    on_abort_.emplace(abort_, [this] {
      for (const std::optional<Link>& link : links_) {
        if (link) link->end();
      }
    });
  }

 private:
  struct Rest {
    bool is_send;
    int peer;
    std::byte* data;
    int64_t bytes;
  };

  void transfer(const std::vector<Message>& messages) override {
    throw_if_aborted(abort_);
    rests_.clear();
    for (const auto& [is_send, peer, tensor] : messages)
      rests_.push_back({is_send, peer, tensor.data, tensor.bytes()});
    while (!rests_.empty()) {
      if (!advance() && !spin()) sleep();
    }
  }

  // Takes the first message of each peer and direction a slice further. Returns whether any moved.
  bool advance() {
    bool has_moved = false;
    for (const Rest& rest : rests_) is_taken_[2 * rest.peer + (rest.is_send ? 1 : 0)] = false;
    for (Rest& rest : rests_) {
      if (std::exchange(is_taken_[2 * rest.peer + (rest.is_send ? 1 : 0)], true)) continue;
      const int64_t moved = links_[rest.peer]->move(rest.is_send, rest.data, rest.bytes);
      rest.data += moved;
      rest.bytes -= moved;
      has_moved |= moved > 0;
    }
    if (has_moved) std::erase_if(rests_, [](const Rest& rest) { return rest.bytes == 0; });
    return has_moved;
  }

  bool spin() {
    for (int look = 0; look < kLooksBeforeYielding; ++look) {
      if (advance()) return true;
    }
    for (const Time end = Clock::now() + patience_; Clock::now() < end; sched_yield()) {
      if (advance()) return true;
    }
    return false;
  }

  void sleep() {
    std::vector<int> peers;
    std::vector<pollfd> sockets;
    for (const Rest& rest : rests_) {
      if (std::count(peers.begin(), peers.end(), rest.peer) > 0) continue;
      peers.push_back(rest.peer);
      sockets.push_back(links_[rest.peer]->fall_asleep());
    }
    if (!advance()) {
      for (const int peer : peers) {
        if (links_[peer]->has_ended()) throw Error("rank {} has ended", members_[peer]);
      }
      if (TEMP_FAILURE_RETRY(
              poll(sockets.data(), sockets.size(), std::min<int64_t>(timeout_.count(), INT32_MAX))) == 0)
        throw Error("nothing came from rank {}", members_[peers.front()]);
    }
    for (size_t i = 0; i < peers.size(); ++i) links_[peers[i]]->wake_up(sockets[i].revents != 0);
  }

  std::vector<int> members_;
  Milliseconds timeout_;
  Clock::duration patience_;
  std::stop_token abort_;
  std::vector<std::optional<Link>> links_;
  std::vector<Rest> rests_;
  std::vector<char> is_taken_;  // by peer and direction
  std::optional<std::stop_callback<std::function<void()>>> on_abort_;
};

}  // namespace

Connect shared_memory_backend(const Endpoint& self, Store& store, Range ranks_of_node,
                              Connect between_nodes) {
  // Waking a sleeper takes longer than most waits between ranks, but a spinning rank hides an idle core from
  // the scheduler.
  const std::chrono::microseconds patience(ranks_of_node.size() <= usable_cores() ? 1000 : 20);
  return [=, &store, between_nodes = std::move(between_nodes)](
             const std::string& name, const std::vector<int>& members,
             Communicator* /*parent*/) -> std::unique_ptr<Communicator> {
    if (members.size() == 1 ||
        !std::all_of(members.begin(), members.end(), [&](int rank) { return ranks_of_node.contains(rank); }))
      return between_nodes(name, members, nullptr);
    return std::make_unique<SharedMemoryCommunicator>(self, store, name, members, patience);
  };
}

}  // namespace tlcoord
