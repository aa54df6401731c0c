#include "worker/keeper/ports.h"

#include <poll.h>
#include <sys/socket.h>

#include <cstring>
#include <random>

#include "common/base/tcp_socket.h"

namespace tlcoord {
namespace {

constexpr int kReachTimeoutMs = 5000;

}  // namespace

int find_free_port(const std::string& ip) {
  const std::string any = ip.find(':') == std::string::npos ? "0.0.0.0" : "::";
  std::random_device seed;
  for (int tries = 0; tries < 1000; ++tries) {
    const int port = std::uniform_int_distribution(20000, 29000)(seed);
    if (TcpSocket({any, port}).try_bind()) return port;
  }
  throw Error("no port from 20000 to 29000 is free for MASTER_PORT");
}

Beacon::Beacon(const std::string& ip) {
  TcpSocket own({ip, 0});
  if (!own.try_bind())
    throw Error("cannot use this node's address, {}: {}; check the worker's --advertise", ip, errno_text());
  port_ = own.port();
  socket_ = std::move(own.descriptor);
}

std::string reach_problem(const HostPort& address) {
  TcpSocket peer(address, SOCK_NONBLOCK);
  int error = peer.try_connect() ? 0 : errno;
  if (error == EINPROGRESS) {
    pollfd waiting{peer.descriptor.get(), POLLOUT, 0};
    if (poll(&waiting, 1, kReachTimeoutMs) == 0) return "no answer in 5 s";
    socklen_t size = sizeof(error);
    getsockopt(peer.descriptor.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  }
  return error == 0 || error == ECONNREFUSED ? "" : std::strerror(error);
}

}  // namespace tlcoord
