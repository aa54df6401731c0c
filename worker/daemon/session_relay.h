#pragma once

#include <memory>

#include "common/base/files.h"
#include "common/rpc/access_file.h"
#include "proto/session.proto.h"

namespace tlcoord {

// Moves a session's messages between its process and the coordinator, on two threads of its own. Each side
// gets to see the other's end as the end of its input. A slow reader holds up only its own session.
class SessionRelay {
 public:
  // `first` goes to the process, and `orders` to the coordinator.
  SessionRelay(Access access, const v1::SessionOrders& orders, v1::SessionData first, Descriptor socket);
  // Cuts both sides off.
  ~SessionRelay();

  bool is_done() const;

 private:
  class Threads;
  std::unique_ptr<Threads> threads_;
};

}  // namespace tlcoord
