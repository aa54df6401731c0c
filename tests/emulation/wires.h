#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "common/base/files.h"

namespace tlcoord::emulation {

struct Parcel {
  bool is_send = false;
  int peer = 0;
  std::string label;  // the two ends' must be equal
  std::string bytes;  // to send, or of the size to receive
};

// The emulated NCCL's links between processes: a local socket from each member to each other one.
class Wires {
 public:
  Wires(std::string id, int rank, int size, std::string gpu);

  // Does what it can without waiting, and returns whether all are connected.
  bool connect();

  // Moves all parcels at once; a send ends only when its receive has. Returns false if a peer has gone, or
  // once `give_up` is set.
  bool carry(std::vector<Parcel>& parcels, const std::atomic<bool>& give_up);

 private:
  std::string id_;
  int rank_;
  int size_;
  std::string gpu_;
  Descriptor listener_;
  std::map<int, Descriptor> to_;
  std::map<int, Descriptor> from_;
};

}  // namespace tlcoord::emulation
