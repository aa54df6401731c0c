#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "worker/engine/comm/communicator.h"
#include "worker/engine/device/device.h"

namespace tlcoord {

// What a rank's streams did and when, by the device's own clock. It does nothing unless it is recording.
class Timeline {
 public:
  // The first two are the compute stream, and the others the communication stream and the TP stream.
  enum class Track { kCompute, kCommunication, kOverlapped, kOverlappedTp };

  struct Work {
    std::string name;  // empty: none
    Track track = Track::kCompute;
    int64_t step = 0;
    int64_t bytes = 0;
  };
  struct Slice {
    Work work;
    Time begin;
    Time end;
  };

  explicit Timeline(Device& device) : device_(device) {}

  void start(int64_t step) { step_ = step; }
  void stop();
  bool is_recording() const { return step_ > 0; }

  // Names the kernels that come from here on.
  void compute(std::string name) { turn_to(device_.compute_stream(), {std::move(name)}); }
  // Records the calls that `call` adds to the stream, which then goes back to its work before.
  void communicate(Stream& stream, std::string name, int64_t bytes, const std::function<void()>& call);

  // Waits for the streams. The slices of a stream never overlap.
  std::vector<Slice> take();

 private:
  struct Turn {
    Stream::Moment moment;
    Work work;
  };

  Track communication_track_of(const Stream& stream) const;
  std::vector<Turn>& turns_of(const Stream& stream) {
    return turns_[static_cast<size_t>(communication_track_of(stream)) - 1];
  }
  void turn_to(Stream& stream, Work work);

  Device& device_;
  int64_t step_ = 0;
  std::array<std::vector<Turn>, 3> turns_;  // by stream
};

// The same group, with its calls on the timeline.
std::unique_ptr<Communicator> recorded(std::unique_ptr<Communicator> group, std::string name,
                                       Timeline& timeline);

}  // namespace tlcoord
