#pragma once

#include <optional>

#include "common/base/process.h"
#include "proto/job/command.proto.h"
#include "proto/rank.proto.h"

namespace tlcoord {

// Finds out which code a program starts with. git runs beside the program, so that it does not slow a
// restart.
class CodeWatch {
 public:
  // Call it in the workdir.
  explicit CodeWatch(const v1::Command& command);

  // Does nothing for another process.
  void note_exit(const ChildExit& exit);
  bool is_pending() const { return git_ != 0; }
  // Returns the version once, if git has finished.
  std::optional<v1::CodeVersion> take();

 private:
  pid_t git_ = 0;
  File output_ = File::in_memory("git's output");
  uint64_t scripts_checksum_ = 0;
  bool has_version_ = true;
};

}  // namespace tlcoord
