// Linked into every program of a ThreadSanitizer build. The system's gRPC and OpenMP are not instrumented, so
// this tells the sanitizer of their locks and joins.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

// The library's function of the same name as the caller.
template <typename Function>
[[gnu::noinline]] Function* original() {
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

struct Region {
  void (*body)(void*);
  void* data;
  char begun = 0;
  char ended = 0;
};

}  // namespace

void absl::Mutex::Lock() {
  static auto* const real = original<void(Mutex*)>();
  real(this);
  __tsan_acquire(this);
}

bool absl::Mutex::TryLock() {
  static auto* const real = original<bool(Mutex*)>();
  if (!real(this)) return false;
  __tsan_acquire(this);
  return true;
}

void absl::Mutex::Unlock() {
  static auto* const real = original<void(Mutex*)>();
  __tsan_release(this);
  real(this);
}

bool absl::CondVar::WaitCommon(Mutex* mutex, synchronization_internal::KernelTimeout t) {
  static auto* const real = original<bool(CondVar*, Mutex*, synchronization_internal::KernelTimeout)>();
  __tsan_release(mutex);
  const bool has_timed_out = real(this, mutex, t);
  __tsan_acquire(mutex);
  return has_timed_out;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  static auto* const real = original<decltype(GOMP_parallel)>();
  Region region{body, data};
  __tsan_release(&region.begun);
  const auto on_each_thread = [](void* argument) {
    auto& shared = *static_cast<Region*>(argument);
    __tsan_acquire(&shared.begun);
    shared.body(shared.data);
    __tsan_release(&shared.ended);
  };
  real(on_each_thread, &region, threads, flags);
  __tsan_acquire(&region.ended);
}
