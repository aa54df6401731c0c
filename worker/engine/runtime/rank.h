#pragma once

#include "common/base/files.h"
#include "worker/engine/runtime/groups.h"
#include "worker/engine/runtime/supervisor.h"

namespace tlcoord {

// The files in the worker's memory that come with a rank's start.
struct SnapshotFiles {
  std::vector<Descriptor> slots;
  std::vector<Descriptor> resumed;  // those that `inherited` names in the start's `resume_from`
};

// What a task is given on each rank.
struct Rank {
  const v1::RankStart& start;
  Device& device;
  Groups& groups;
  Supervisor& supervisor;

  // Call it before unwinding frees memory that a stream may still be using. It returns only in a survivor.
  void give_up(const std::exception& error) const {
    supervisor.give_up(error);
    device.drain();
  }
};

enum class Outcome { kFinished, kStopped };

// Returns task.run(). If that throws, the rank gives up while the task's memory is still there.
template <typename Task>
Outcome run_or_give_up(Task& task, const Rank& rank) {
  try {
    return task.run();
  } catch (const std::exception& error) {
    rank.give_up(error);
    throw;
  }
}

}  // namespace tlcoord
