#include "tests/emulation/wires.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <deque>

#include "tests/emulation/gpu.h"

namespace tlcoord::emulation {
namespace {

constexpr size_t kLabelBytes = 96;

struct Hello {
  int rank;
  std::array<char, 256> gpu;
};

struct Address : sockaddr_un {
  Address(const std::string& id, int rank) : sockaddr_un{AF_UNIX} {
    fmt::format("tlcoord-emulation-{}-{}", id, rank).copy(sun_path + 1, sizeof(sun_path) - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(this); }
};

// One parcel on its way: its label, its bytes, and then one byte back.
struct Progress {
  Parcel& parcel;
  int socket;
  std::string frame = fmt::format("{:{}}{}", parcel.label, kLabelBytes, parcel.bytes);
  size_t moved = 0;

  bool is_done() const { return moved > frame.size(); }
  bool is_writing() const { return parcel.is_send == (moved < frame.size()); }

  // Returns false if the peer has gone.
  bool advance() {
    const size_t wanted = std::max<size_t>(1, frame.size() - moved);
    char receipt = 0;
    char* at = moved < frame.size() ? &frame[moved] : &receipt;
    const ssize_t count = is_writing() ? send(socket, at, wanted, MSG_DONTWAIT | MSG_NOSIGNAL)
                                       : recv(socket, at, wanted, MSG_DONTWAIT);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    moved += count;
    if (!frame.starts_with(parcel.label))
      require(false, fmt::format("NCCL calls must match, but '{}' met '{}'", parcel.label,
                                 frame.substr(0, kLabelBytes)));
    if (is_done()) parcel.bytes = frame.substr(kLabelBytes);
    return true;
  }
};

}  // namespace

Wires::Wires(std::string id, int rank, int size, std::string gpu)
    : id_(std::move(id)),
      rank_(rank),
      size_(size),
      gpu_(std::move(gpu)),
      listener_(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0)) {
  require(bind(listener_.get(), Address(id_, rank).get(), sizeof(Address)) == 0 &&
              listen(listener_.get(), size) == 0,
          "an id serves one communicator, with each rank once");
}

bool Wires::connect() {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_ || to_.contains(peer)) continue;
    Descriptor wire(socket(AF_UNIX, SOCK_STREAM, 0));
    Hello hello{rank_};
    gpu_.copy(hello.gpu.data(), hello.gpu.size() - 1);
    if (::connect(wire.get(), Address(id_, peer).get(), sizeof(Address)) == 0 &&
        send(wire.get(), &hello, sizeof(hello), MSG_NOSIGNAL) > 0)
      to_[peer] = std::move(wire);
  }
  if (Descriptor wire(accept(listener_.get(), nullptr, nullptr)); wire.is_open()) {
    if (Hello hello{}; recv(wire.get(), &hello, sizeof(hello), MSG_WAITALL) == sizeof(hello)) {
      require(hello.gpu.data() != gpu_, "two ranks of one host must not share a GPU");
      from_[hello.rank] = std::move(wire);
    }
  }
  return std::ssize(to_) == size_ - 1 && std::ssize(from_) == size_ - 1;
}

bool Wires::carry(std::vector<Parcel>& parcels, const std::atomic<bool>& give_up) {
  std::map<int, std::deque<Progress>> by_socket;
  for (Parcel& parcel : parcels) {
    const int socket = (parcel.is_send ? to_ : from_).at(parcel.peer).get();
    by_socket[socket].push_back({parcel, socket});
  }
  while (!give_up) {
    std::vector<pollfd> waits;
    for (auto& [socket, queue] : by_socket) {
      if (!queue.empty() && !queue.front().advance()) return false;
      if (!queue.empty() && queue.front().is_done()) queue.pop_front();
      if (!queue.empty())
        waits.push_back({socket, static_cast<short>(queue.front().is_writing() ? POLLOUT : POLLIN)});
    }
    if (waits.empty()) return true;
    poll(waits.data(), waits.size(), 5);
  }
  return false;
}

}  // namespace tlcoord::emulation
