#include "worker/engine/comm/nccl/session.h"

#include "worker/engine/device/cuda/check.h"

namespace tlcoord::cuda {
namespace {

constexpr Milliseconds kWatchPeriod{10};

std::string describe(ncclResult_t result, ncclComm_t handle) {
  const std::string detail = ncclGetLastError(handle);
  return detail.empty() ? ncclGetErrorString(result)
                        : fmt::format("{} ({})", detail, ncclGetErrorString(result));
}

ncclResult_t state_of(ncclComm_t handle) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result = ncclCommGetAsyncError(handle, &state);
  return result != ncclSuccess ? result : state;
}

ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

}  // namespace

NcclSession::NcclSession(Alarm& alarm, Milliseconds timeout, std::stop_token abort)
    : alarm_(alarm), timeout_(timeout), abort_(std::move(abort)) {
  int gpu = 0;
  check(cudaGetDevice(&gpu), "name its GPU");
  watcher_ = std::thread([this, gpu] { watch(gpu); });
}

NcclSession::~NcclSession() {
  {
    const Lock lock(mutex_);
    is_closing_ = true;
  }
  closing_.notify_all();
  watcher_.join();
}

ncclUniqueId NcclSession::make_id() {
  ncclUniqueId id{};
  if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess)
    throw InputError("NCCL cannot listen; check the worker's --advertise and NCCL_SOCKET_IFNAME: {}",
                     describe(result, nullptr));
  return id;
}

NcclSession::Group& NcclSession::join(const std::string& name, const ncclUniqueId& id, int rank, int size) {
  Lock lock(mutex_);
  alarm_.throw_if_raised();
  Group& group = groups_.emplace_back();
  group.name = name;
  ncclConfig_t config = non_blocking();
  await(group, "start", ncclCommInitRankConfig(&group.handle, size, id, rank, &config), lock);
  return group;
}

// A non-blocking split reports through the parent, and only then delivers the new handle.
NcclSession::Group* NcclSession::split(Group& parent, const std::string& name, int color, int rank) {
  Lock lock(mutex_);
  alarm_.throw_if_raised();
  Group& group = groups_.emplace_back();
  group.name = name;
  ncclConfig_t config = non_blocking();
  const std::atomic_ref result(group.split_result);
  const ncclResult_t begun = ncclCommSplit(parent.handle, color, rank, &group.split_result, &config);
  await(parent, "split", begun == ncclSuccess ? state_of(parent.handle) : begun, lock,
        [&] { return color == NCCL_SPLIT_NOCOLOR || result.load() != nullptr; });
  if (color == NCCL_SPLIT_NOCOLOR) return nullptr;
  group.handle = result;
  await(group, "start", state_of(group.handle), lock);
  return &group;
}

void NcclSession::leave(Group& group) {
  const Lock lock(mutex_);
  if (group.handle == nullptr) return;
  if (abort_.stop_requested() || std::uncaught_exceptions() > 0) return abort_all();
  ncclCommDestroy(std::exchange(group.handle, nullptr));
}

void NcclSession::issue(Group& group, const char* what, CudaStream& stream,
                        const std::function<ncclResult_t(ncclComm_t)>& calls) {
  stream.blocked().start(stream.handle());
  group.stopwatch.start(stream.handle(), what);
  {
    Lock lock(mutex_);
    alarm_.throw_if_raised();
    await(group, what, calls(group.handle), lock);
  }
  group.stopwatch.stop(stream.handle());
  stream.blocked().stop(stream.handle());
}

void NcclSession::await(Group& group, const char* what, ncclResult_t result, Lock& lock,
                        const std::function<bool()>& is_done) {
  group.awaited = what;
  const Time start = Clock::now();
  for (const Backoff backoff; result != ncclSuccess || !is_done(); result = state_of(group.handle)) {
    try {
      check_progress(group, what, result, start);
    } catch (const Error&) {
      give_up(std::current_exception());
      throw;
    }
    lock.unlock();
    backoff.pause();
    lock.lock();
    alarm_.throw_if_raised();
  }
  group.awaited = nullptr;
}

void NcclSession::check_progress(Group& group, const char* what, ncclResult_t result, Time since) const {
  throw_if_aborted(abort_);
  if (result == ncclRemoteError)
    throw PeerError("a peer left, or the link to it failed, during the {} group's {}: {}", group.name, what,
                    describe(result, group.handle));
  if (result == ncclSystemError) {
    throw Error(
        "a system call failed on this node during the {} group's {}: {}; check the size of /dev/shm, the "
        "limit on locked memory (ulimit -l) and the network, or set env.NCCL_DEBUG to INFO for details",
        group.name, what, describe(result, group.handle));
  }
  if (result != ncclSuccess && result != ncclInProgress)
    throw Error("NCCL failed during the {} group's {}: {}", group.name, what, describe(result, group.handle));
  if (Clock::now() - since > timeout_)
    throw PeerError("a peer exceeded communication.timeout during the {} group's {}", group.name, what);
}

void NcclSession::watch(int gpu) {
  Lock lock(mutex_);
  try {
    check(cudaSetDevice(gpu), "select the GPU");
    while (!closing_.wait_for(lock, kWatchPeriod, [this] { return is_closing_; })) {
      // An idle group's errors can wait for its next use: a peer that has finished may leave.
      for (Group& group : groups_) {
        if (group.handle == nullptr) continue;
        const Stopwatch::Running running = group.stopwatch.running().value_or(Stopwatch::Running{});
        group.begun = group.stopwatch.ended() + (running.label != nullptr ? 1 : 0);
        group.running = running.label;
        if (running.label != nullptr)
          check_progress(group, running.label, state_of(group.handle), running.since);
      }
    }
  } catch (const Error&) {
    give_up(std::current_exception());
  }
}

void NcclSession::give_up(const std::exception_ptr& error) {
  alarm_.raise(error);
  abort_all();
}

// Each abort waits for the GPU, where one group's kernel may be stuck behind another's. So all communicators
// are aborted together.
void NcclSession::abort_all() {
  ncclGroupStart();
  for (Group& group : groups_) {
    if (group.handle != nullptr) ncclCommAbort(std::exchange(group.handle, nullptr));
  }
  ncclGroupEnd();
}

}  // namespace tlcoord::cuda
