// tlcoord exec
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>
#include <csignal>

#include "common/base/process.h"
#include "common/base/text.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"

namespace tlcoord {
namespace {

v1::TerminalSize terminal_size() {
  winsize window{};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
  v1::TerminalSize size;
  size.set_rows(window.ws_row);
  size.set_columns(window.ws_col);
  return size;
}

// While it lives, every key goes to the remote terminal, Ctrl-C included.
class RawTerminal {
 public:
  RawTerminal() {
    tcgetattr(STDIN_FILENO, &before_);
    termios raw = before_;
    cfmakeraw(&raw);
    tcsetattr(STDIN_FILENO, TCSADRAIN, &raw);
  }
  RawTerminal(const RawTerminal&) = delete;
  RawTerminal& operator=(const RawTerminal&) = delete;
  ~RawTerminal() { tcsetattr(STDIN_FILENO, TCSADRAIN, &before_); }

 private:
  termios before_{};
};

void feed_input(SignalQueue& resizes, const Client::Send& send, const std::stop_token& stop) {
  const Descriptor stopped(eventfd(0, EFD_CLOEXEC));
  const std::stop_callback wake(stop, [&] { eventfd_write(stopped.get(), 1); });
  std::array<pollfd, 3> news = {
      {{STDIN_FILENO, POLLIN, 0}, {resizes.fd(), POLLIN, 0}, {stopped.get(), POLLIN, 0}}};
  while (poll(news.data(), news.size(), -1), !stop.stop_requested()) {
    v1::SessionData data;
    if (resizes.next() != 0) {
      *data.mutable_resize() = terminal_size();
    } else if (news[0].revents != 0) {
      std::array<char, 65536> buffer;
      const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
      if (count > 0) {
        data.set_input(buffer.data(), count);
      } else {
        data.set_ends_input(true);
        news[0].fd = -1;
      }
    }
    if (!send(data)) return;
  }
}

void write_all(std::FILE* stream, const std::string& bytes) {
  if (std::fwrite(bytes.data(), 1, bytes.size(), stream) != bytes.size() || std::fflush(stream) != 0)
    throw Error("cannot write the command's output: {}", errno_text());
}

}  // namespace

ExitStatus exec_command(const Arguments& arguments) {
  if (arguments.words.empty())
    throw InputError("give the command after --, as in 'tlcoord exec {} -- bash'", arguments.job);
  SignalQueue resizes{SIGWINCH};
  Client client(client_access(arguments));
  v1::SessionOrders orders;
  orders.mutable_attempt()->set_job(client.status(arguments.job).id());
  v1::ExecOrders& exec = *orders.mutable_exec();
  exec.set_rank(arguments.rank.value_or(0));
  exec.mutable_words()->Add(arguments.words.begin(), arguments.words.end());
  std::optional<RawTerminal> raw;
  if (isatty(STDIN_FILENO) != 0 && isatty(STDOUT_FILENO) != 0) {
    *exec.mutable_terminal() = terminal_size();
    exec.set_terminal_type(printable(current_environment()["TERM"]));
    raw.emplace();
  }
  const int status =
      client.exec(orders, std::bind_front(feed_input, std::ref(resizes)), [](const v1::SessionData& data) {
        write_all(stdout, data.output());
        write_all(stderr, data.errors());
      });
  return static_cast<ExitStatus>(status);
}

}  // namespace tlcoord
