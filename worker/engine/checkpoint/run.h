#pragma once

#include "common/base/notify.h"
#include "common/output/run_record.h"
#include "common/weights/checkpoint_folder.h"
#include "worker/engine/optim/model_state.h"
#include "worker/engine/runtime/output_lease.h"
#include "worker/engine/runtime/rank.h"

namespace tlcoord {

// What saving and restoring need to know of one rank's run.
struct Run {
  const v1::RankStart& start;
  const v1::Plan& plan;
  const RunRecord& record;
  // These two change with each step, so they are only for the main thread.
  const LossTrend& loss_trend;
  Milestone& milestone;
  const GenerationClaim& generation;
  Device& device;
  Groups& groups;
  ModelState& state;
  SnapshotFiles& snapshot_files;
  Notify notify;

  bool is_leader() const { return start.rank() == 0; }
  fs::path checkpoints() const { return fs::path(start.job().output()) / "checkpoints"; }

  // Without its files.
  Manifest manifest(int64_t step) const;
};

}  // namespace tlcoord
