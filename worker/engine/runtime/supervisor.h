#pragma once

#include "proto/rank.proto.h"
#include "worker/engine/comm/communicator.h"
#include "worker/engine/comm/store.h"

namespace tlcoord {

// What a rank sees of its worker. Any thread may notify it, or announce a shard.
class Supervisor : public Store {
 public:
  virtual void report(const v1::Progress& progress) = 0;
  // Shown to the user once, however many ranks give it.
  virtual void notify(const std::string& notice) = 0;

  virtual void announce(const v1::SnapshotShard& shard) = 0;

  // SIGTERM ends the process at once, since there is nothing to save. After this call it sets stop_requested
  // instead.
  virtual void catch_stop_signal() = 0;
  virtual bool stop_requested() const = 0;

  // Tells the worker why the rank leaves the attempt. If the cause is elsewhere and the rank may survive, it
  // aborts the communicators and returns. Otherwise it ends the process without unwinding, since peers must
  // not learn of the failure before the worker does.
  virtual void give_up(const std::exception& error) = 0;
};

// The counters of a task that has no training steps.
inline v1::Counters counters_of(const Traffic& traffic) {
  v1::Counters counters;
  counters.set_communications(traffic.operations);
  counters.set_bytes_communicated(traffic.bytes);
  counters.set_communication_seconds(traffic.seconds);
  return counters;
}

}  // namespace tlcoord
