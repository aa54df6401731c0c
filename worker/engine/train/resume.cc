#include "worker/engine/train/resume.h"

#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/run_length.h"
#include "common/weights/lora_run.h"
#include "proto/job/model.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/runtime/initial_weights.h"

namespace tlcoord {
namespace {

void announce_resuming(const Run& run, const Manifest& manifest, const std::string& source) {
  const v1::Job& job = run.start.job();
  const bool is_first_attempt = run.start.attempt().number() == 0;
  if (is_first_attempt && manifest.step == job.train().steps()) {
    run.notify(fmt::format("{} already holds all {} steps; raise {} to go on", job.output(), manifest.step,
                           length_key(job.train())));
  } else {
    run.notify("resuming from " + source);
  }
  const int64_t last_traced = job.monitoring().last_traced_step();
  if (is_first_attempt && last_traced > 0 && last_traced <= manifest.step)
    run.notify("monitoring.trace_steps are done already, so there is no new trace");
  if (!manifest.residuals.empty() && manifest.residuals != residuals_fingerprint(run.plan))
    run.notify("the compression's residuals are dropped, since the layout or the compression has changed");
  if (manifest.precision != precision_name(run.plan)) {
    run.notify(
        fmt::format("the checkpoint was trained in {} and this job runs in {}, so rounding will differ",
                    manifest.precision, precision_name(run.plan)));
  }
}

void require_same_base(const Run& run, const std::string& fingerprint) {
  const std::string& folder = run.start.job().model().path();
  if (!folder.empty() && fingerprint != run.record.identity.initial_weights)
    throw InputError("the weights in {} have changed since the job was submitted", folder);
}

void require_same_adapter(const Run& run, const std::string& fingerprint) {
  const std::string& folder = run.start.job().model().adapter();
  if (!folder.empty() && fingerprint != run.record.settings.at(kInitialAdapterKey))
    throw InputError("the adapter in {} has changed since the job was submitted", folder);
}

}  // namespace

Restored resume_or_initialise(const Run& run, TrainingMemory& memory) {
  Restored restored = restore(run, memory.state);
  run.snapshot_files.resumed.clear();  // so that the worker can free them
  if (memory.state.step() == 0) memory.recent_steps.clear();
  if (restored.survivor) {
    if (run.start.rank() == *restored.survivor) memory.recent_steps.complete_file(run.start.job().output());
    run.groups.await_all();  // before rank 0 opens that file
  } else if (has_frozen_weights(run.plan)) {
    // No checkpoint or snapshot has frozen weights.
    require_same_base(run, load_frozen_weights(run.state, run.start, run.groups));
  }
  if (restored.manifest) {
    announce_resuming(run, *restored.manifest, restored.source);
  } else if (has_frozen_weights(run.plan)) {
    require_same_adapter(run, load_initial_adapter(run.state, run.start, run.groups));
  } else {
    require_same_base(run, load_initial_weights(run.state, run.start, run.groups));
  }
  return restored;
}

v1::Plan plan_for_resuming(const Run& run, const Manifest& manifest) {
  const v1::Train& train = run.start.job().train();
  const v1::Plan& plan = run.plan;
  if (train.micro_batch_size() != 0 || train.dynamic_batching().enabled()) return plan;
  if (manifest.mesh != Mesh::of(plan).sizes || manifest.micro_batch_size == plan.micro_batch_size())
    return plan;
  v1::Plan earlier = with_micro_batch_size(plan, train.global_batch_size(), manifest.micro_batch_size);
  if (peak_memory(earlier) > peak_memory(plan)) {
    run.notify(fmt::format("micro-batches were {} and are now {}, so rounding will differ",
                           manifest.micro_batch_size, plan.micro_batch_size()));
    return plan;
  }
  run.notify(fmt::format("keeping the checkpoint's micro-batches of {}", manifest.micro_batch_size));
  return earlier;
}

}  // namespace tlcoord
