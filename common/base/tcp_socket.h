#pragma once

#include <sys/socket.h>

#include "common/base/address.h"
#include "common/base/files.h"

namespace tlcoord {

// A new socket, and the numeric address that it is for. Calls that fail leave the reason in errno.
class TcpSocket {
 public:
  explicit TcpSocket(const HostPort& where, int flags = 0);

  bool try_bind();
  bool try_connect();
  int port() const;  // once it is bound

  Descriptor descriptor;

 private:
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&storage_); }

  sockaddr_storage storage_{};
  socklen_t length_ = 0;
};

}  // namespace tlcoord
