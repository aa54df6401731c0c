#include "worker/keeper/exec_session.h"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <unistd.h>
#include <csignal>

#include "common/base/process_table.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "worker/keeper/keeper.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kMeasuringPeriod{200};

winsize size_of(const v1::TerminalSize& size) {
  return {.ws_row = static_cast<unsigned short>(size.rows()),
          .ws_col = static_cast<unsigned short>(size.columns())};
}

// The end to read from, and the end to write to.
std::pair<Descriptor, Descriptor> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw Error("cannot make a pipe: {}", errno_text());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Launch launch_for(const v1::ExecOrders& orders) {
  Launch launch{
      .arguments = {orders.words().begin(), orders.words().end()}, .environment = {}, .starts_session = true};
  for (const std::string& entry : orders.environment()) add_entry(entry, launch.environment);
  // Or a Python that it starts would report its steps and stacks as the rank's.
  for (const char* name : {"TL_RANK_DIR", "TL_KEEPER_PID"}) launch.environment.erase(name);
  if (orders.has_terminal()) launch.environment["TERM"] = orders.terminal_type();
  if (chdir(orders.workdir().c_str()) != 0)
    throw InputError("cannot enter {}: {}", orders.workdir(), errno_text());
  launch.environment["PWD"] = orders.workdir();
  launch.arguments[0] = find_program(orders.words(0), launch.environment["PATH"]);
  if (launch.arguments[0].empty())
    throw InputError("there is no program '{}' that may be run, in the rank's PATH or folder",
                     orders.words(0));
  return launch;
}

class ExecSession {
 public:
  ExecSession(const v1::ExecOrders& orders, RankChannel& worker)
      : worker_(worker), memory_bytes_(orders.memory_bytes()) {
    Launch launch = launch_for(orders);
    std::array<Descriptor, 3> theirs;
    if (orders.has_terminal()) {
      const winsize size = size_of(orders.terminal());
      int ours = -1;
      int terminal = -1;
      if (openpty(&ours, &terminal, nullptr, nullptr, &size) != 0)
        throw Error("cannot make a terminal: {}", errno_text());
      input_ = Descriptor(ours);
      output_ = Descriptor(dup(ours));
      theirs = {Descriptor(terminal), Descriptor(dup(terminal)), Descriptor(dup(terminal))};
      launch.takes_terminal = true;
    } else {
      std::tie(theirs[0], input_) = make_pipe();
      std::tie(output_, theirs[1]) = make_pipe();
      std::tie(errors_, theirs[2]) = make_pipe();
    }
    for (const Descriptor* own : {&input_, &output_, &errors_}) fcntl(own->get(), F_SETFL, O_NONBLOCK);
    launch.input = theirs[0].get();
    launch.output = theirs[1].get();
    launch.errors = theirs[2].get();
    command_ = spawn(launch);
  }

  int run() {
    std::optional<ChildExit> exit;
    while (!exit) {
      pass_on_input();
      std::array<pollfd, 5> news = {
          {{kChannelDescriptor, static_cast<short>(unwritten_.empty() ? POLLIN | POLLRDHUP : POLLRDHUP), 0},
           {unwritten_.empty() ? -1 : input_.get(), POLLOUT, 0},
           {output_.get(), POLLIN, 0},
           {errors_.get(), POLLIN, 0},
           {signals_.fd(), POLLIN, 0}}};
      poll(news.data(), news.size(), static_cast<int>(kMeasuringPeriod.count()));
      enforce_memory_limit();
      if ((news[0].revents & (POLLRDHUP | POLLHUP)) != 0) throw AccessError("the session was cut off");
      pass_on_output();
      while (signals_.next() != 0) {
      }
      while (const std::optional<ChildExit> ended = try_reap(-1)) {
        if (ended->pid == command_) exit = ended;
      }
    }
    kill_descendants();
    while (pass_on_output()) {
    }
    return exit->signal != 0 ? 128 + exit->signal : exit->code;
  }

 private:
  void enforce_memory_limit() {
    if (memory_bytes_ == 0 || Clock::now() - measured_at_ < kMeasuringPeriod) return;
    measured_at_ = Clock::now();
    if (memory_use(getpid(), memory_bytes_) > memory_bytes_)
      throw Error("the command was killed for using more than the job's resources.memory, {}",
                  format_size(memory_bytes_));
  }

  // Takes no more from the worker while the command has not read what there is.
  void pass_on_input() {
    while (true) {
      const ssize_t count =
          unwritten_.empty() ? 0 : write(input_.get(), unwritten_.data(), unwritten_.size());
      if (count < 0 && errno == EAGAIN) return;
      unwritten_.erase(0, count < 0 ? std::string::npos : count);
      if (!unwritten_.empty()) continue;
      const std::optional<v1::ToRank> message = worker_.receive(Milliseconds(0));
      if (!message) return;
      const v1::SessionData& data = message->session();
      unwritten_ = data.input();
      if (data.has_ends_input()) input_ = Descriptor();
      if (const winsize size = size_of(data.resize()); data.has_resize())
        ioctl(input_.get(), TIOCSWINSZ, &size);
    }
  }

  // Returns whether there was any.
  bool pass_on_output() {
    bool had_any = false;
    for (Descriptor* source : {&output_, &errors_}) {
      std::array<char, 65536> buffer;
      const ssize_t count = read(source->get(), buffer.data(), buffer.size());
      if (count == 0 || (count < 0 && errno != EAGAIN)) *source = Descriptor();
      if (count <= 0) continue;
      v1::FromRank message;
      v1::SessionData& data = *message.mutable_session();
      (source == &output_ ? data.mutable_output() : data.mutable_errors())->assign(buffer.data(), count);
      worker_.send(message);
      had_any = true;
    }
    return had_any;
  }

  SignalQueue signals_{SIGCHLD, SIGPIPE};
  RankChannel& worker_;
  int64_t memory_bytes_;
  Time measured_at_;
  pid_t command_ = 0;
  Descriptor input_;
  Descriptor output_;
  Descriptor errors_;
  std::string unwritten_;
};

}  // namespace

int run_exec_session(const v1::ExecOrders& orders, RankChannel& worker) {
  return ExecSession(orders, worker).run();
}

}  // namespace tlcoord
