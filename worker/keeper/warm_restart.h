#pragma once

#include "common/base/process.h"
#include "worker/keeper/rank_folder.h"

// The keeper's side of a warm restart. python/tlcoord/_rank/spare.py is the other side.
namespace tlcoord {

// Whether the launch goes straight into Python, so that starting it early runs none of the user's code.
bool starts_python(const Launch& launch);

// The program's own command, started early. Our sitecustomize holds it before it reads the script.
class SparePython {
 public:
  // `imports` is the file in which the live rank lists what it has imported.
  SparePython(const RankFolder& folder, Launch launch, const fs::path& imports);

  pid_t pid() const { return pid_; }
  // Whether it can stand in for a start of `launch`.
  bool fits(const Launch& launch) const;
  // Lets it run the script, with the environment of `launch`.
  void release(const Launch& launch);

 private:
  const RankFolder& folder_;
  Launch launch_;
  File go_;
  pid_t pid_ = 0;
};

}  // namespace tlcoord
