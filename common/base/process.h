#pragma once

#include <sys/types.h>

#include <csignal>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/time.h"

namespace tlcoord {

using Environment = std::map<std::string, std::string>;

Environment current_environment();
// As NAME=value, and back.
std::vector<std::string> entries_of(const Environment& environment);
void add_entry(std::string_view entry, Environment& environment);

// The descriptor on which a child finds `Launch::channel`.
inline constexpr int kChannelDescriptor = 3;

struct Account {
  std::string name;
  std::string home;
  uid_t user = 0;
  gid_t group = 0;
  std::vector<gid_t> groups;
};

// Throws an InputError if there is no such user.
Account find_account(const std::string& name);
Account find_account(uid_t user);

// The program that `name` stands for, given a PATH, or "". A name with a slash stands for itself.
std::string find_program(const std::string& name, std::string_view path);

struct Launch {
  std::vector<std::string> arguments;  // the first is the program's path
  Environment environment = current_environment();
  int output = -1;        // becomes standard output
  int errors = -1;        // becomes standard error
  int channel = -1;       // optional
  std::vector<int> more;  // with a channel: they get the numbers after it
  int cgroup = -1;        // optional: the cgroup.procs to join
  std::optional<Account> account;
  std::vector<int> cpus;  // to bind it to; empty: those of this process
  int input = -1;         // becomes standard input; else /dev/null does
  bool starts_session = false;
  bool takes_terminal = false;  // with a session: `input` becomes its controlling terminal
};

// Starts a child in a process group or a session of its own, with no other descriptors and no blocked
// signals. The child is killed when the calling thread ends, so call this from the main thread.
pid_t spawn(const Launch& launch);

struct ChildExit {
  pid_t pid = 0;
  int code = 0;
  int signal = 0;
};

// Collects the child `pid`, or any child for -1, if it has ended.
std::optional<ChildExit> try_reap(pid_t pid);

struct ProgramResult {
  int status = 0;  // as a shell would give it
  std::string output;
  std::string errors;
};

// Runs a program from the PATH to its end, from any thread. Throws an InputError if there is no such program.
ProgramResult run_program(std::vector<std::string> arguments, int input = -1);

std::string signal_name(int signal);                     // "SIGKILL"
std::optional<int> parse_signal(std::string_view text);  // "SIGUSR1", "usr1" or "10"

// Turns signals into something to poll. Construct it before any thread starts.
class SignalQueue {
 public:
  SignalQueue(std::initializer_list<int> signals);

  // The next signal, or 0 if none comes in time.
  int next(Milliseconds timeout = Milliseconds(0));
  int fd() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

// A request to stop in good order. Only another Ctrl-C, a second or more later, forces it: `timeout` and
// closing terminals deliver one request twice.
class StopRequest {
 public:
  // Takes any signal, and returns whether it is the first to ask for a stop.
  bool note(int signal);

  bool is_made() const { return made_at_.has_value(); }
  bool is_forced() const { return is_forced_; }

 private:
  std::optional<Time> made_at_;
  bool is_forced_ = false;
};

}  // namespace tlcoord
