#pragma once

#include <functional>

#include "common/base/time.h"

namespace tlcoord {

// A queue of work that runs in order, possibly after the call that added it returns.
class Stream {
 public:
  virtual ~Stream() = default;

  // Makes later work here wait for all that `other` holds now.
  virtual void wait_for(Stream& other) = 0;
  virtual void run_on_host(std::function<void()> work) = 0;
  // Returns once the work so far is done, or throws its first error.
  virtual void synchronize() = 0;
  // How long this stream has spent in host work and waiting for others, so not in kernels.
  virtual double blocked_seconds() const = 0;

  // When the stream comes this far. Call the result only once it has.
  using Moment = std::function<Time()>;
  virtual Moment mark() = 0;
};

// Makes later work on `second` wait for all that `first` holds now. They may be the same stream.
inline void run_after(Stream& first, Stream& second) {
  if (&first != &second) second.wait_for(first);
}

}  // namespace tlcoord
