// Stands in for a slow, hung or wrong processor, or a slow or fussy disk, once LD_PRELOAD has it in a rank.
// Each trouble lasts for as long as the worker's folder has a file of its name.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdint>
#include <ctime>
#include <utility>

namespace {

bool has(const char* trouble) { return access(trouble, F_OK) == 0; }

int64_t microseconds_worked_since_last_call() {
  thread_local int64_t before = 0;
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  const int64_t now = used.tv_sec * 1'000'000 + used.tv_nsec / 1000;
  return now - std::exchange(before, now);
}

template <typename Function>
Function* original(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" {

// Each matrix product begins with this.
[[gnu::visibility("default")]] int omp_get_max_threads() {
  static auto* const real = original(omp_get_max_threads, "omp_get_max_threads");
  while (has("spinning")) {
  }
  const int64_t worked = microseconds_worked_since_last_call();
  if (has("slow")) usleep(2000 + 3 * worked);
  return real();
}

// Flips one bit of one result of the processor, in the bias correction of an optimizer step.
[[gnu::visibility("default")]] double pow(double x, double y) noexcept {
  static auto* const real = reinterpret_cast<double (*)(double, double)>(dlsym(RTLD_NEXT, "pow"));
  const bool flips = x == 0.9 && has("flipping");
  return std::bit_cast<double>(std::bit_cast<uint64_t>(real(x, y)) ^ (flips ? uint64_t{1} << 32 : 0));
}

[[gnu::visibility("default")]] int mkdir(const char* path, mode_t mode) noexcept {
  while (has("stuck-disk")) usleep(1000);
  return mkdirat(AT_FDCWD, path, mode);
}

[[gnu::visibility("default")]] int fsync(int fd) {
  static auto* const real = original(fsync, "fsync");
  while (has("stuck-disk")) usleep(1000);
  return real(fd);
}

// Leaves a file "met" to show that a trouble had its chance.
[[gnu::visibility("default")]] ssize_t pwrite(int fd, const void* buf, size_t n, off_t offset) {
  static auto* const real = original(pwrite, "pwrite");
  const bool refuses = has("no-direct-writes");
  if ((fcntl(fd, F_GETFL) & O_DIRECT) == 0 || (!refuses && !has("short-direct-writes")))
    return real(fd, buf, n, offset);
  close(creat("met", 0600));
  if (!refuses) return real(fd, buf, n / 8192 * 4096, offset);
  errno = EINVAL;
  return -1;
}

[[gnu::visibility("default")]] int rename(const char* from, const char* to) noexcept {
  static auto* const real = original(rename, "rename");
  if (has("slow-folders")) usleep(50000);
  return real(from, to);
}
}
