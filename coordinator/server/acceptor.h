#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "common/base/address.h"

namespace tlcoord {

// Accepts connections for gRPC, whose own listener stops for good once it has run out of descriptors. This
// one also leaves some descriptors for the state and the logs: near the limit, it closes new connections at
// once.
class Acceptor {
 public:
  // It takes over the connection's descriptor.
  using Handler = std::function<void(int listener, int connection)>;

  // Throws an InputError, which names --listen, if it cannot listen there.
  explicit Acceptor(HostPort address);

  int port() const { return address_.port; }
  void start(Handler handler);

 private:
  void accept_connections(const std::stop_token& stop, const Handler& handler) const;

  HostPort address_;
  std::vector<Descriptor> listeners_;
  std::jthread thread_;
};

}  // namespace tlcoord
