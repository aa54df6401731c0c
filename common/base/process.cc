#include "common/base/process.h"

#include <grp.h>
#include <poll.h>
#include <pwd.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include <sys/ioctl.h>
#include "common/base/text.h"
#include "common/base/units.h"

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
                               char* const* environment, std::vector<int>& sources, const cpu_set_t& cpus) {
  constexpr int kCannotRun = 127;
  if (launch.starts_session) {
    setsid();
    if (launch.takes_terminal) ioctl(launch.input, TIOCSCTTY, 0);
  } else {
    setpgid(0, 0);
  }
  if (launch.cgroup >= 0 && write(launch.cgroup, "0", 1) != 1) _exit(kCannotRun);
  if (!launch.cpus.empty()) sched_setaffinity(0, sizeof cpus, &cpus);  // after the cgroup, which resets it
  if (const std::optional<Account>& account = launch.account;
      account && (syscall(SYS_setgroups, account->groups.size(), account->groups.data()) != 0 ||
                  syscall(SYS_setgid, account->group) != 0 || syscall(SYS_setuid, account->user) != 0))
    _exit(kCannotRun);
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // after the change of user, which clears it
  if (getppid() != parent) _exit(kCannotRun);

  // Move every source out of the way first: one may sit on another's target.
  const auto count = static_cast<int>(sources.size());
  if (sources[0] < 0) sources[0] = open("/dev/null", O_RDONLY);
  for (int& source : sources) source = fcntl(source, F_DUPFD, count);
  for (int target = 0; target < count; ++target) {
    if (sources[target] >= 0) dup2(sources[target], target);
  }
  closefrom(count);

  for (int number = 1; number < SIGRTMIN; ++number) signal(number, SIG_DFL);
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
  for (char** entry = environ; *entry != nullptr; ++entry) add_entry(*entry, environment);
  return environment;
}

std::vector<std::string> entries_of(const Environment& environment) {
  std::vector<std::string> entries;
  for (const auto& [name, value] : environment) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

void add_entry(std::string_view entry, Environment& environment) {
  if (const size_t equals = entry.find('='); equals != std::string::npos)
    environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
}

Account find_account(uid_t user) {
  const passwd* entry = getpwuid(user);
  if (entry == nullptr) throw InputError("there is no user {} on this machine", user);
  return find_account(std::string(entry->pw_name));
}

Account find_account(const std::string& name) {
  const passwd* entry = getpwnam(name.c_str());
  if (entry == nullptr) throw InputError("there is no user '{}' on this machine", name);
  Account account{name, entry->pw_dir, entry->pw_uid, entry->pw_gid};
  int count = 0;
  getgrouplist(name.c_str(), account.group, nullptr, &count);
  account.groups.resize(count);
  getgrouplist(name.c_str(), account.group, account.groups.data(), &count);
  return account;
}

std::string find_program(const std::string& name, std::string_view path) {
  const auto is_program = [](const fs::path& file) {
    return access(file.c_str(), X_OK) == 0 && !fs::is_directory(file);
  };
  if (name.find('/') != std::string::npos) return is_program(name) ? name : "";
  for (const std::string& folder : split(path, ':')) {
    if (const fs::path file = fs::path(folder.empty() ? "." : folder) / name; is_program(file)) return file;
  }
  return "";
}

pid_t spawn(const Launch& launch) {
  const std::vector<std::string> entries = entries_of(launch.environment);
  const std::vector<char*> arguments = pointers_to(launch.arguments);
  const std::vector<char*> environment = pointers_to(entries);
  std::vector<int> descriptors = {launch.input, launch.output, launch.errors};
  if (launch.channel >= 0) descriptors.push_back(launch.channel);
  descriptors.insert(descriptors.end(), launch.more.begin(), launch.more.end());
  cpu_set_t cpus{};
  for (const int cpu : launch.cpus) CPU_SET(cpu, &cpus);
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) throw Error("cannot start {}: {}", launch.arguments[0], errno_text());
  if (pid == 0) become_child(launch, parent, arguments.data(), environment.data(), descriptors, cpus);
  // On both sides, so that the group exists whichever runs first.
  if (!launch.starts_session) setpgid(pid, pid);
  return pid;
}

std::optional<ChildExit> try_reap(pid_t pid) {
  int status = 0;
  const pid_t ended = waitpid(pid, &status, WNOHANG);
  if (ended <= 0) return std::nullopt;
  if (WIFSIGNALED(status)) return ChildExit{.pid = ended, .signal = WTERMSIG(status)};
  return ChildExit{.pid = ended, .code = WEXITSTATUS(status)};
}

ProgramResult run_program(std::vector<std::string> arguments, int input) {
  const std::string name = arguments.at(0);
  arguments[0] = find_program(name, current_environment()["PATH"]);
  if (arguments[0].empty())
    throw InputError("this needs the program '{}', which is not in the PATH; install it", name);
  const File output = File::in_memory("output");
  const File errors = File::in_memory("errors");
  const pid_t pid = spawn(
      {.arguments = std::move(arguments), .output = output.fd(), .errors = errors.fd(), .input = input});
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status),
          output.read_at(0, output.size()), errors.read_at(0, errors.size())};
}

std::string signal_name(int signal) {
  const char* name = sigabbrev_np(signal);
  return name != nullptr ? fmt::format("SIG{}", name) : fmt::format("signal {}", signal);
}

std::optional<int> parse_signal(std::string_view text) {
  for (int number = 1; number < SIGRTMIN; ++number) {
    const std::string name = to_lower(signal_name(number));
    if (parse_integer(text) == number || to_lower(text) == name || "sig" + to_lower(text) == name)
      return number;
  }
  return std::nullopt;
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
  if (signal != SIGINT && signal != SIGTERM && signal != SIGHUP && signal != SIGQUIT) return false;
  if (made_at_) {
    is_forced_ |= signal == SIGINT && seconds_since(*made_at_) >= 1;
    return false;
  }
  made_at_ = Clock::now();
  return true;
}

}  // namespace tlcoord
