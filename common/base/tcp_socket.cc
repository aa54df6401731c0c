#include "common/base/tcp_socket.h"

#include <netdb.h>

#include <cstring>

namespace tlcoord {

TcpSocket::TcpSocket(const HostPort& where, int flags) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(where.host.c_str(), std::to_string(where.port).c_str(), &hints, &found) != 0)
    throw Error("'{}' is not an IP address", where.host);
  length_ = found->ai_addrlen;
  std::memcpy(&storage_, found->ai_addr, length_);
  freeaddrinfo(found);
  descriptor = Descriptor(socket(storage_.ss_family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
}

bool TcpSocket::try_bind() {
  return bind(descriptor.get(), address(), length_) == 0 &&
         getsockname(descriptor.get(), address(), &length_) == 0;
}

bool TcpSocket::try_connect() { return connect(descriptor.get(), address(), length_) == 0; }

int TcpSocket::port() const {
  return ntohs(reinterpret_cast<const sockaddr_in*>(&storage_)->sin_port);  // where IPv6 has it too
}

}  // namespace tlcoord
