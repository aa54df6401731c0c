#include "worker/keeper/ports.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <random>

namespace tlcoord {
namespace {

constexpr int kReachTimeoutMs = 5000;

struct Socket {
  explicit Socket(const HostPort& where) {
    const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (getaddrinfo(where.host.c_str(), std::to_string(where.port).c_str(), &hints, &found) != 0)
      throw Error("'{}' is not an IP address", where.host);
    length = found->ai_addrlen;
    std::memcpy(&storage, found->ai_addr, length);
    freeaddrinfo(found);
    descriptor = Descriptor(socket(storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  }

  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage); }
  bool try_bind() { return bind(descriptor.get(), address(), length) == 0; }

  sockaddr_storage storage{};
  socklen_t length = 0;
  Descriptor descriptor;
};

}  // namespace

int find_free_port(const std::string& ip) {
  const std::string any = ip.find(':') == std::string::npos ? "0.0.0.0" : "::";
  std::random_device seed;
  for (int tries = 0; tries < 1000; ++tries) {
    const int port = std::uniform_int_distribution(20000, 29000)(seed);
    if (Socket({any, port}).try_bind()) return port;
  }
  throw Error("no port from 20000 to 29000 is free for MASTER_PORT");
}

Beacon::Beacon(const std::string& ip) {
  Socket own({ip, 0});
  if (!own.try_bind() || getsockname(own.descriptor.get(), own.address(), &own.length) != 0)
    throw Error("cannot use this node's address, {}: {}; check the worker's --advertise", ip, errno_text());
  port_ = ntohs(reinterpret_cast<sockaddr_in*>(own.address())->sin_port);  // where IPv6 has it too
  socket_ = std::move(own.descriptor);
}

std::string reach_problem(const HostPort& address) {
  Socket peer(address);
  int error = connect(peer.descriptor.get(), peer.address(), peer.length) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    pollfd waiting{peer.descriptor.get(), POLLOUT, 0};
    if (poll(&waiting, 1, kReachTimeoutMs) == 0) return "no answer in 5 s";
    socklen_t size = sizeof(error);
    getsockopt(peer.descriptor.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  return error == 0 || error == ECONNREFUSED ? "" : std::strerror(error);
}

}  // namespace tlcoord
