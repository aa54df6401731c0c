#pragma once

#include <optional>
#include <string>

#include "common/base/json.h"
#include "common/base/notify.h"
#include "common/base/process.h"

namespace tlcoord {

// A helper has used up the CPU time that it allowed itself with channel.limit_cpu_time.
class OutOfTimeError : public InputError {
 public:
  using InputError::InputError;
};

// A module of python/tlcoord/_helpers, run as a child process. Its `main(request)` answers through
// _helpers/channel.py. The child is killed when this object is destroyed, or the thread that made it ends.
//
// The interpreter is $TLCOORD_PYTHON, else that of lib/tlcoord/venv beside the programs' folder, else the
// PATH's python3.
class PythonHelper {
 public:
  // `purpose` is the subject of errors, such as "reading a.parquet". `on_progress` gets what the module
  // passes to channel.progress.
  PythonHelper(std::string_view module, const Json& request, std::string purpose, Notify on_progress = {},
               Environment environment = current_environment());
  PythonHelper(const PythonHelper&) = delete;
  PythonHelper& operator=(const PythonHelper&) = delete;
  ~PythonHelper();

  // Waits for what the module next passes to channel.send. Returns nothing once the module has finished.
  // A Refusal, a missing library and a missing Python are InputErrors. A Failure or a crash is an Error.
  std::optional<std::string> next();

  // Gives channel.receive its next message, of at most kMaxFrameBytes.
  void send(const std::string& message);

 private:
  [[noreturn]] void report_crash();

  std::string purpose_;
  Notify on_progress_;
  std::string python_;
  File log_;  // the child's standard output and error
  Descriptor channel_;
  std::string received_;
  pid_t pid_ = 0;  // 0: collected
  bool has_finished_ = false;
};

}  // namespace tlcoord
