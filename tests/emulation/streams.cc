// The CUDA runtime's streams and events.

#include <condition_variable>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "common/base/time.h"
#include "tests/emulation/gpu.h"

namespace {

// Reached once that much of the stream's work is done.
struct Mark {
  cudaStream_t stream = nullptr;
  int64_t position = 0;
};

}  // namespace

struct CUstream_st {
  struct Wait {
    int64_t before;  // the position of the work that it holds up
    Mark mark;
  };

  std::deque<std::function<void()>> work;
  std::deque<Wait> waits;
  int64_t added = 0;
  int64_t done = 0;
  int64_t wanted = 0;  // by the host
  bool is_reserved = false;
};

struct CUevent_st {
  bool has_timing = false;
  std::optional<Mark> mark;
  std::shared_ptr<tlcoord::Time> time;
};

namespace tlcoord::emulation {
namespace {

using Lock = std::unique_lock<std::mutex>;

// One thread runs the work of all streams.
struct Engine {
  std::mutex mutex;
  std::condition_variable changed;
  std::list<CUstream_st> streams;
  int host_waits = 0;

  void advance(Mark to, Lock& lock) {
    CUstream_st& stream = *to.stream;
    while (stream.done < to.position) {
      if (!stream.waits.empty() && stream.waits.front().before < to.position) {
        advance(stream.waits.front().mark, lock);
        stream.waits.pop_front();
        continue;
      }
      const std::function<void()> work = std::move(stream.work.front());
      stream.work.pop_front();
      lock.unlock();
      work();
      lock.lock();
      ++stream.done;
    }
  }

  [[noreturn]] void serve() {
    Lock lock(mutex);
    while (true) {
      const auto due = std::find_if(streams.begin(), streams.end(),
                                    [](const CUstream_st& each) { return each.done < each.wanted; });
      if (due != streams.end()) {
        advance({&*due, due->wanted}, lock);
      } else {
        changed.notify_all();
        changed.wait(lock);
      }
    }
  }

  void demand(CUstream_st& stream) {
    if (std::exchange(stream.wanted, stream.added) == stream.added) return;
    ++host_waits;
    changed.notify_all();
  }
};

Engine& engine() {
  static Engine* const instance = [] {
    auto* made = new Engine;
    std::thread(&Engine::serve, made).detach();
    return made;
  }();
  return *instance;
}

Mark add(cudaStream_t stream, std::function<void()> work) {
  require(stream != nullptr, "the default stream is not ordered with non-blocking ones");
  require(!stream->is_reserved, "nothing may join a stream while an NCCL call on it is in progress");
  stream->work.push_back(std::move(work));
  return {stream, ++stream->added};
}

bool is_reached(const CUevent_st& event) {
  return !event.mark || event.mark->stream->done >= event.mark->position;
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> work) {
  const Lock lock(engine().mutex);
  add(stream, std::move(work));
}

void reserve(cudaStream_t stream, bool is_reserved) {
  const Lock lock(engine().mutex);
  stream->is_reserved = is_reserved;
}

void finish_all_streams() {
  Lock lock(engine().mutex);
  for (CUstream_st& stream : engine().streams) {
    engine().demand(stream);
    engine().changed.wait(lock, [&, so_far = stream.added] { return stream.done >= so_far; });
  }
}

}  // namespace tlcoord::emulation

using namespace tlcoord::emulation;

int emulated_host_waits() {
  const Lock lock(engine().mutex);
  return engine().host_waits;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  current_gpu();
  const Lock lock(engine().mutex);
  *stream = &engine().streams.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Lock lock(engine().mutex);
  engine().demand(*stream);
  return stream->done == stream->added ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const Lock lock(engine().mutex);
  require(flags == 0 && event->mark, "waiting for an event that was never recorded waits for nothing");
  stream->waits.push_back({stream->added, *event->mark});
  add(stream, [] {});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  current_gpu();
  *event = new CUevent_st{.has_timing = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock(engine().mutex);
  event->time = std::make_shared<tlcoord::Time>();
  event->mark = add(stream, [time = event->time] { *time = tlcoord::Clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Lock lock(engine().mutex);
  return is_reached(*event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const Lock lock(engine().mutex);
  for (cudaEvent_t event : {start, end})
    require(event->has_timing && event->mark && is_reached(*event),
            "only timed events that are done have a time");
  *ms = static_cast<float>(1000 * tlcoord::to_seconds(*end->time - *start->time));
  return cudaSuccess;
}
