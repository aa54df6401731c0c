#pragma once

#include <optional>

#include "common/base/address.h"
#include "common/base/process.h"
#include "proto/rank.pb.h"

namespace tlcoord {

// What a user's program is given and what it leaves: its environment, and the files that this names.
class ProgramFiles {
 public:
  explicit ProgramFiles(const v1::RankStart& start);

  Environment environment(const HostPort& master) const;

  // From the lines that the program has added to TL_PROGRESS_FILE since the last call, if any.
  std::optional<v1::Progress> take_progress();

  // Whether its latest output has a Python traceback that does not blame a peer.
  bool shows_own_error() const;
  // Fills in what the program's last words tell of its failure.
  void explain(v1::ProgramEnd& end, int master_port) const;

 private:
  const v1::RankStart& start_;
  TemporaryFolder folder_{"tlcoord-rank"};
  File progress_file_;
  int64_t progress_read_ = 0;
  v1::Progress progress_;
};

}  // namespace tlcoord
