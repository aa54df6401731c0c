#include "common/base/python_helper.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <utility>
#include <vector>

#include "common/base/frames.h"
#include "common/base/host.h"
#include "common/base/log_file.h"
#include "common/base/text.h"

namespace tlcoord {
namespace {

// The first byte of a frame, as in _helpers/channel.py.
enum FrameKind : char {
  kData = 'D',
  kProgress = 'P',
  kEnd = 'E',
  kRefusal = 'R',
  kFailure = 'F',
  kMissing = 'M',
};

constexpr int64_t kTailBytes = 2048;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path own_python() {
  return python_folder().parent_path().parent_path().parent_path() / "lib/tlcoord/venv/bin/python";
}

std::string how_to_install(const std::string& python) {
  if (!variable("TLCOORD_PYTHON").empty()) {
    return fmt::format("run '{} -m pip install -r {}', or unset TLCOORD_PYTHON", python,
                       (python_folder() / "requirements.txt").string());
  }
  return fmt::format("run {} there, as the user who installed tlcoord",
                     (python_folder().parent_path() / "setup-python").string());
}

// The interpreter and its options.
std::vector<std::string> find_python(const std::string& purpose) {
  if (const std::string stated = variable("TLCOORD_PYTHON"); !stated.empty()) {
    const std::string python = find_program(stated, variable("PATH"));
    if (python.empty()) {
      throw InputError("{} needs Python, but TLCOORD_PYTHON is '{}', which is no program on {}", purpose,
                       stated, host_name());
    }
    return {python};
  }
  // -I keeps the user's PYTHONPATH, PYTHONHOME and packages out of our own environment.
  if (access(own_python().c_str(), X_OK) == 0) return {own_python(), "-I"};
  const std::string python = find_program("python3", variable("PATH"));
  if (python.empty()) {
    throw InputError("{} needs Python 3.10 or later, which {} lacks; install it, and {}", purpose,
                     host_name(), how_to_install(python));
  }
  return {python};
}

}  // namespace

PythonHelper::PythonHelper(std::string_view module, const Json& request, std::string purpose,
                           Notify on_progress, Environment environment)
    : purpose_(std::move(purpose)),
      on_progress_(std::move(on_progress)),
      log_(File::in_memory("a Python helper's log")) {
  Launch launch{.arguments = find_python(purpose_),
                .environment = std::move(environment),
                .output = log_.fd(),
                .errors = log_.fd()};
  python_ = launch.arguments[0];
  launch.arguments.insert(launch.arguments.end(),
                          {"-B", python_folder() / "tlcoord/_helpers/__main__.py", std::string(module)});

  File input = File::in_memory("a Python helper's request");
  input.write_at(0, request.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Error("cannot make a socket for {}: {}", purpose_, errno_text());
  channel_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  launch.input = input.fd();
  launch.channel = theirs.get();
  pid_ = spawn(launch);
}

PythonHelper::~PythonHelper() {
  if (pid_ == 0) return;
  kill(-pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::optional<std::string> PythonHelper::next() {
  while (!has_finished_) {
    const std::optional<std::string> frame = read_frame(channel_.get(), received_);
    if (!frame || frame->empty()) report_crash();
    std::string text = frame->substr(1);
    switch (frame->front()) {
      case kData: return text;
      case kProgress:
        if (on_progress_) on_progress_(text);
        break;
      case kEnd: has_finished_ = true; break;
      case kRefusal: throw InputError("{}", printable(text));
      case kMissing:
        throw InputError("{} needs {}, which {} on {} lacks; {}", purpose_, text, python_, host_name(),
                         how_to_install(python_));
      case kFailure:
      default: throw Error("{}", printable(text));
    }
  }
  return std::nullopt;
}

void PythonHelper::send(const std::string& message) {
  send_frame(channel_.get(), message);  // if the child has ended, next() says why
}

void PythonHelper::report_crash() {
  int status = 0;
  if (pid_ != 0) waitpid(std::exchange(pid_, 0), &status, 0);
  if (WIFSIGNALED(status) && WTERMSIG(status) == SIGPROF) throw OutOfTimeError("{} takes too long", purpose_);
  const std::string how =
      WIFSIGNALED(status) ? signal_name(WTERMSIG(status)) : fmt::format("code {}", WEXITSTATUS(status));
  throw Error("{} failed: {} ended with {}. {}", purpose_, python_, how,
              printable(trim(tail_of_log(log_.fd(), kTailBytes))));
}

}  // namespace tlcoord
