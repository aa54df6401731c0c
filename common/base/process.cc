#include "common/base/process.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace tlcoord {
namespace {

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Runs between fork and exec in a threaded program, so it makes system calls only.
[[noreturn]] void become_child(const Launch& launch, pid_t parent, char* const* arguments,
                               char* const* environment) {
  constexpr int kCannotRun = 127;
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(kCannotRun);

  // Move every source out of the way first: one may sit on another's target.
  std::array sources{open("/dev/null", O_RDONLY), launch.output, launch.errors, launch.channel};
  for (int& source : sources) source = fcntl(source, F_DUPFD, kChannelDescriptor + 1);
  for (int target = 0; target <= kChannelDescriptor; ++target) {
    if (sources[target] >= 0) dup2(sources[target], target);
  }
  closefrom(launch.channel >= 0 ? kChannelDescriptor + 1 : kChannelDescriptor);

  for (const int ignored : {SIGPIPE, SIGINT, SIGTERM}) signal(ignored, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  execve(arguments[0], arguments, environment);
  const char* reason = strerrordesc_np(errno);
  for (const char* part : std::initializer_list<const char*>{"cannot run ", arguments[0], ": ", reason}) {
    if (write(STDERR_FILENO, part, std::strlen(part)) < 0) break;
  }
  _exit(kCannotRun);
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '='))
      environment.emplace(std::string(*entry, equals - *entry), equals + 1);
  }
  return environment;
}

pid_t spawn(const Launch& launch) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : launch.environment) entries.push_back(fmt::format("{}={}", name, value));
  const std::vector<char*> arguments = pointers_to(launch.arguments);
  const std::vector<char*> environment = pointers_to(entries);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) throw Error("cannot start {}: {}", launch.arguments[0], errno_text());
  if (pid == 0) become_child(launch, parent, arguments.data(), environment.data());
  setpgid(pid, pid);  // on both sides, so that the group exists whichever runs first
  return pid;
}

std::optional<ChildExit> try_reap(pid_t pid) {
  int status = 0;
  const pid_t ended = waitpid(pid, &status, WNOHANG);
  if (ended <= 0) return std::nullopt;
  if (WIFSIGNALED(status)) return ChildExit{.pid = ended, .signal = WTERMSIG(status)};
  return ChildExit{.pid = ended, .code = WEXITSTATUS(status)};
}

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

SignalQueue::SignalQueue(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : signals) {
    struct sigaction inherited {};
    sigaction(number, nullptr, &inherited);
    if (number != SIGHUP || inherited.sa_handler != SIG_IGN) sigaddset(&set, number);  // respects nohup
  }
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  descriptor_ = Descriptor(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!descriptor_.is_open()) throw Error("signalfd failed: {}", errno_text());
}

int SignalQueue::next(Milliseconds timeout) {
  pollfd waiting{fd(), POLLIN, 0};
  signalfd_siginfo info{};
  if (poll(&waiting, 1, static_cast<int>(timeout.count())) <= 0) return 0;
  return read(fd(), &info, sizeof info) == sizeof info ? static_cast<int>(info.ssi_signo) : 0;
}

bool StopRequest::note(int signal) {
  if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP) return false;
  if (made_at_) {
    is_forced_ |= signal == SIGINT && seconds_since(*made_at_) >= 1;
    return false;
  }
  made_at_ = Clock::now();
  return true;
}

}  // namespace tlcoord
