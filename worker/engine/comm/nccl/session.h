#pragma once

#include <nccl.h>

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include <stop_token>
#include "worker/engine/comm/communicator.h"
#include "worker/engine/device/cuda/cuda_stream.h"

namespace tlcoord::cuda {

// All of a rank's dealings with NCCL. Its communicators never block, so each wait has a deadline. The thread
// that feeds the GPU can still be stuck in CUDA, behind a collective that never ends; so another watches for
// errors and timeouts, raises the device's alarm, and aborts every communicator.
class NcclSession {
 public:
  struct Group {
    std::string name;
    ncclComm_t handle = nullptr;        // null once aborted
    ncclComm_t split_result = nullptr;  // one of NCCL's threads writes it
    Stopwatch stopwatch;
    // For threads that must not call CUDA.
    std::atomic<int64_t> begun = 0;
    std::atomic<const char*> running = nullptr;  // on the GPU
    std::atomic<const char*> awaited = nullptr;  // by the host, as when NCCL first connects to a peer
  };

  // `abort` takes effect only at a collective: at once if one is under way, and otherwise at the next. So it
  // raises no alarm during work that needs no peer, such as an update.
  NcclSession(Alarm& alarm, Milliseconds timeout, std::stop_token abort);
  ~NcclSession();

  static ncclUniqueId make_id();
  Group& join(const std::string& name, const ncclUniqueId& id, int rank, int size);
  // Collective over `parent`. Members with one `color` form a group, in the order of their `rank`. Null for
  // NCCL_SPLIT_NOCOLOR.
  Group* split(Group& parent, const std::string& name, int color, int rank);
  // Waits until what this rank has sent has left it, unless the attempt has failed.
  void leave(Group& group);

  // Returns once what `calls` asks of NCCL is on the stream.
  void issue(Group& group, const char* what, CudaStream& stream,
             const std::function<ncclResult_t(ncclComm_t)>& calls);

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Until the call that gave `result` is no longer in progress, and `is_done` holds.
  void await(
      Group& group, const char* what, ncclResult_t result, Lock& lock,
      const std::function<bool()>& is_done = [] { return true; });
  void check_progress(Group& group, const char* what, ncclResult_t result, Time since) const;
  void watch(int gpu);
  void give_up(const std::exception_ptr& error);
  void abort_all();

  Alarm& alarm_;
  Milliseconds timeout_;
  std::stop_token abort_;
  std::mutex mutex_;  // NCCL takes one thread at a time
  std::list<Group> groups_;
  std::condition_variable closing_;
  bool is_closing_ = false;
  std::thread watcher_;
};

}  // namespace tlcoord::cuda
