#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/base/files.h"
#include "common/base/json.h"
#include "common/base/notify.h"

namespace tlcoord {

// The event files in tensorboard/, which rank 0 keeps as a copy of metrics.jsonl with each step once.
//
// An attempt cuts the earlier files back to the step that it resumes from, and then writes a file of its own,
// since a running TensorBoard only reads forwards. Steps that the earlier files lack come from metrics.jsonl,
// so nothing here needs to be synced to disk. Storage errors are warned of once, and never thrown.
class TensorBoardLog {
 public:
  TensorBoardLog(fs::path output, int64_t steps_done, Notify warn);

  // Takes a line of metrics.jsonl. If its step is there already, only its validation losses are added.
  void add(const Json& line);

 private:
  void try_to_write();
  void take_over();
  void write_pending();

  fs::path output_;
  int64_t steps_done_;  // by earlier attempts
  Notify warn_;
  bool has_taken_over_ = false;
  int64_t first_new_step_ = 0;  // the first that the earlier files lack
  bool has_warned_ = false;
  bool has_given_up_ = false;
  std::string pending_;  // whole records
  std::optional<File> file_;
  int64_t written_bytes_ = 0;
};

}  // namespace tlcoord
