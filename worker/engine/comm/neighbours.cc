#include "worker/engine/comm/neighbours.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace tlcoord {
namespace {

void require(bool succeeded, const char* action) {
  if (!succeeded)
    throw Error("cannot {} for the ranks of this node: {}; set communication.backend to gloo", action,
                errno_text());
}

// Any other failure is this rank's own.
bool unless_peer_left(bool succeeded, const char* action) {
  require(succeeded || errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE, action);
  return succeeded;
}

Descriptor open_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  require(made.is_open(), "make a socket");
  return made;
}

// The kernel picks an abstract address, which this returns.
std::string listen_on(const Descriptor& listener) {
  sockaddr_un address{.sun_family = AF_UNIX};
  socklen_t size = sizeof(address);
  auto* const plain = reinterpret_cast<sockaddr*>(&address);
  require(bind(listener.get(), plain, sizeof(sa_family_t)) == 0 && listen(listener.get(), SOMAXCONN) == 0 &&
              getsockname(listener.get(), plain, &size) == 0,
          "listen");
  return {reinterpret_cast<const char*>(&address), size};
}

// Any user may connect to an abstract address.
bool is_same_user(const Descriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// A member's place and one descriptor, as a socket carries them.
class Greeting {
 public:
  Greeting() = default;
  Greeting(const Greeting&) = delete;
  Greeting& operator=(const Greeting&) = delete;

  bool send_on(const Descriptor& connection, const Descriptor& memory) {
    cmsghdr* const header = CMSG_FIRSTHDR(&message_);
    *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    const int fd = memory.get();
    std::memcpy(CMSG_DATA(header), &fd, sizeof(fd));
    return unless_peer_left(TEMP_FAILURE_RETRY(sendmsg(connection.get(), &message_, MSG_NOSIGNAL)) >= 0,
                            "send shared memory");
  }

  // Nothing if the peer has left.
  Descriptor receive_from(const Descriptor& connection) {
    const ssize_t got = TEMP_FAILURE_RETRY(recvmsg(connection.get(), &message_, MSG_CMSG_CLOEXEC));
    if (!unless_peer_left(got >= 0, "receive shared memory") || got != sizeof(place)) return Descriptor();
    errno = EMFILE;  // the kernel drops a descriptor that it has no place for
    require(message_.msg_controllen > 0, "receive shared memory");
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message_)), sizeof(fd));
    return Descriptor(fd);
  }

  int place = 0;

 private:
  iovec data_{&place, sizeof(place)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control_{};
  msghdr message_{
      .msg_iov = &data_, .msg_iovlen = 1, .msg_control = control_.data(), .msg_controllen = control_.size()};
};

bool is_readable_by(Time deadline, const Descriptor& descriptor) {
  pollfd entry{descriptor.get(), POLLIN, 0};
  const int64_t left = std::chrono::ceil<Milliseconds>(deadline - Clock::now()).count();
  return TEMP_FAILURE_RETRY(poll(&entry, 1, std::clamp<int64_t>(left, 0, INT32_MAX))) > 0;
}

}  // namespace

// Each member connects to the members before it, and passes them the shared memory.
std::vector<Neighbour> meet_neighbours(const Endpoint& self, Store& store, const std::string& name,
                                       const std::vector<int>& members, int64_t shared_bytes) {
  const int own = place_of(self.rank, members);
  std::vector<std::string> keys;
  for (int place = 0; place < own; ++place) keys.push_back(fmt::format("{}/{}", name, members[place]));
  const Descriptor listener = open_socket();
  const KeyValues addresses =
      store.exchange({{fmt::format("{}/{}", name, self.rank), listen_on(listener)}}, keys, self.timeout);

  std::vector<Neighbour> all(members.size());
  for (int place = 0; place < own; ++place) {
    auto& [connection, memory] =
        all[place] = {open_socket(), Descriptor(memfd_create("tlrank-link", MFD_CLOEXEC))};
    require(memory.is_open() && ftruncate(memory.get(), shared_bytes) == 0, "make shared memory");
    const std::string& address = addresses.at(keys[place]);
    Greeting greeting;
    greeting.place = own;
    const auto* const plain = reinterpret_cast<const sockaddr*>(address.data());
    if (!unless_peer_left(connect(connection.get(), plain, address.size()) == 0, "connect") ||
        !is_same_user(connection) || !greeting.send_on(connection, memory))
      throw PeerError("rank {} left before the {} group was formed", members[place], name);
  }
  const Time deadline = Clock::now() + self.timeout;
  const std::stop_callback wake(self.abort, [&] { shutdown(listener.get(), SHUT_RDWR); });
  for (size_t met = own + 1; met < members.size();) {
    if (!is_readable_by(deadline, listener))
      throw PeerError("a peer did not join the {} group within communication.timeout", name);
    Descriptor connection(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    throw_if_aborted(self.abort);
    require(connection.is_open(), "accept a connection");
    if (!is_same_user(connection)) continue;
    Greeting greeting;
    Descriptor memory =
        is_readable_by(deadline, connection) ? greeting.receive_from(connection) : Descriptor();
    if (!memory.is_open()) throw PeerError("a peer left before the {} group was formed", name);
    all.at(greeting.place) = {std::move(connection), std::move(memory)};
    ++met;
  }
  return all;
}

}  // namespace tlcoord
