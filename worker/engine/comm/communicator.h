#pragma once

#include <vector>

#include "worker/engine/device/stream.h"
#include "worker/engine/device/tensor.h"

namespace tlcoord {

// A peer failed or went silent. The cause is elsewhere.
class PeerError : public Error {
 public:
  using Error::Error;
};

struct Message {
  bool is_send = false;
  int peer = 0;  // within the group
  Tensor tensor;
};

// Each collective, send and receive counts once, with this rank's payload.
struct Traffic {
  int64_t operations = 0;
  int64_t bytes = 0;
  double seconds = 0;
};

// A group of ranks. Calls are ordered on the given stream, and every member makes them in the same order.
// In a group of one they do nothing.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Sums in place. Every member gets the same bits, whatever the timing.
  virtual void all_reduce(Tensor tensor, Stream& stream) = 0;
  // `tensor` is size() equal shards, of which this rank has filled its own.
  virtual void all_gather(Tensor tensor, Stream& stream) = 0;
  // Starts the messages together and waits for all. They have no tags, and pair up in order for each peer.
  virtual void exchange(std::vector<Message> messages, Stream& stream) = 0;

  // Read it only while no call is in flight.
  virtual Traffic traffic() const = 0;
};

}  // namespace tlcoord
