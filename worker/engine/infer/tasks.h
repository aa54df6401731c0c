#pragma once

#include "worker/engine/comm/groups.h"
#include "worker/engine/comm/supervisor.h"

// The tasks that only run a model forward. Neither has anything to save, so a request to stop ends the
// process.
namespace tlcoord {

// Writes evaluation.json. A new attempt starts over.
void evaluate(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor);

// Writes completions.jsonl, going on after those that are there.
void generate(const v1::RankStart& start, Device& device, Groups& groups, Supervisor& supervisor);

// Fails the rank without freeing the task's memory, which a stream may still be using.
template <typename Task>
void run_or_fail(Task& task, Supervisor& supervisor) {
  try {
    task.run();
  } catch (const std::exception& error) {
    supervisor.fail(error);
  }
}

}  // namespace tlcoord
