// Linked into every program of a ThreadSanitizer build. The system's gRPC, Gloo and OpenMP are not
// instrumented, so this tells the sanitizer of their locks and joins.

#include <absl/synchronization/mutex.h>
#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpc/support/alloc.h>
#include <grpcpp/support/server_callback.h>
#include <microhttpd.h>
#include <openssl/ssl.h>
#include <sanitizer/tsan_interface.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <condition_variable>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" void AnnotateIgnoreWritesBegin(const char* file, int line);
extern "C" void AnnotateIgnoreWritesEnd(const char* file, int line);
// NOLINTEND(readability-identifier-naming)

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

char decrypted_bytes = 0;
char accepted_sockets = 0;
char transferred_bytes = 0;

// What came before an operation's start, and any bytes that it received, come before its completion.
grpc_event after_completion(grpc_event event) {
  if (event.type != GRPC_OP_COMPLETE) return event;
  __tsan_acquire(event.tag);
  __tsan_acquire(&decrypted_bytes);
  return event;
}

// An allocation counts as a write by the library's thread. A suppression would miss those whose stack is too
// old to be restored.
template <typename... Arguments>
void* allocate_unseen(void* (*allocate)(Arguments...), Arguments... arguments) {
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  void* block = allocate(arguments...);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
  return block;
}

}  // namespace

void* gpr_malloc(size_t size) {
  static auto* const real = original<decltype(gpr_malloc)>();
  return allocate_unseen(real, size);
}

void* gpr_zalloc(size_t size) {
  static auto* const real = original<decltype(gpr_zalloc)>();
  return allocate_unseen(real, size);
}

void* gpr_realloc(void* p, size_t size) {
  static auto* const real = original<decltype(gpr_realloc)>();
  return allocate_unseen(real, p, size);
}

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

int SSL_read(SSL* ssl, void* buf, int num) {
  static auto* const real = original<decltype(SSL_read)>();
  const int count = real(ssl, buf, num);
  __tsan_release(&decrypted_bytes);
  return count;
}

int accept4(int fd, sockaddr* addr, socklen_t* addr_len, int flags) {
  static auto* const real = original<int(int, sockaddr*, socklen_t*, int)>();
  const int connection = real(fd, addr, addr_len, flags);
  __tsan_release(&accepted_sockets);
  return connection;
}

// The sanitizer sees neither gRPC closing a socket nor fcntl reusing its number for the HTTP server, so it
// would take the two sockets for one.
MHD_Result MHD_add_connection(MHD_Daemon* daemon, MHD_socket client_socket, const sockaddr* addr,
                              socklen_t addrlen) {
  static auto* const real = original<decltype(MHD_add_connection)>();
  __tsan_acquire(&accepted_sockets);
  return real(daemon, client_socket, addr, addrlen);
}

ssize_t recv(int fd, void* buf, size_t n, int flags) {
  static auto* const real = original<ssize_t(int, void*, size_t, int)>();
  const ssize_t count = real(fd, buf, n, flags);
  __tsan_release(&transferred_bytes);
  return count;
}

ssize_t writev(int fd, const iovec* iovec, int count) {
  static auto* const real = original<decltype(writev)>();
  const ssize_t written = real(fd, iovec, count);
  __tsan_release(&transferred_bytes);
  return written;
}

// After an abort, a Gloo buffer is destroyed while the I/O thread may be using it. Its destructor spins until
// that thread has let go, and the first call that it makes after that is this one.
std::condition_variable::~condition_variable() { __tsan_acquire(&transferred_bytes); }

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const real = original<decltype(grpc_call_start_batch)>();
  __tsan_release(tag);
  return real(call, ops, nops, tag, reserved);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline, void* reserved) {
  static auto* const real = original<decltype(grpc_completion_queue_next)>();
  return after_completion(real(cq, deadline, reserved));
}

grpc_event grpc_completion_queue_pluck(grpc_completion_queue* cq, void* tag, gpr_timespec deadline,
                                       void* reserved) {
  static auto* const real = original<decltype(grpc_completion_queue_pluck)>();
  return after_completion(real(cq, tag, deadline, reserved));
}

// The last reference to a call may be dropped by the library's copy of the inline code that counts them.
void grpc::internal::ServerCallbackCall::ScheduleOnDone(bool inline_ondone) {
  static auto* const real = original<void(ServerCallbackCall*, bool)>();
  __tsan_acquire(&callbacks_outstanding_);
  real(this, inline_ondone);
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
