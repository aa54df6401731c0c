#include "worker/engine/checkpoint/restore.h"

#include "common/base/text.h"
#include "proto/job/train.proto.h"
#include "worker/engine/checkpoint/snapshot_reader.h"

namespace tlcoord {
namespace {

// The prepare step has checked the newest checkpoint, but an older one may be of other data.
void require_same_run(const Run& run, const CheckpointReader& checkpoint) {
  const Manifest& manifest = checkpoint.manifest();
  const std::vector<std::string> differences =
      identity_differences({manifest.identity, manifest.settings, checkpoint.model_files().at("config.json")},
                           run.record, run.start.job().train().continues_on_other_data());
  if (!differences.empty()) refuse_other_run(run.start.job().output(), differences);
  if (manifest.step > run.start.job().train().steps())
    refuse_other_run(run.start.job().output(), {fmt::format("train.steps of {} or more", manifest.step)});
}

std::optional<Manifest> try_checkpoint(const Run& run, CheckpointName name) {
  try {
    const CheckpointReader reader(run.checkpoints() / name.to_string());
    require_same_run(run, reader);
    run.state.load(reader.shards(), reader.manifest().residuals == residuals_fingerprint(run.plan),
                   run.start.threads());
    return reader.manifest();
  } catch (const DamagedCheckpoint& error) {
    run.notify(
        fmt::format("warning: skipping the damaged checkpoint of step {}: {}", name.step, error.what()));
    return std::nullopt;
  }
}

std::optional<Manifest> try_snapshot(const Run& run, int64_t live_step, CheckpointName newest_checkpoint) {
  const v1::SnapshotOrders& orders = run.start.snapshots();
  try {
    const SnapshotReader reader(orders, run.groups.abort);
    const CheckpointName name{reader.manifest().generation, reader.manifest().step};
    if (name < newest_checkpoint) return std::nullopt;
    if (name.step == live_step) return reader.manifest();
    run.state.load(reader.shards(), reader.manifest().residuals == residuals_fingerprint(run.plan),
                   run.start.threads());
    return reader.manifest();
  } catch (const Error& error) {
    throw_if_aborted(run.groups.abort);
    run.notify(fmt::format("warning: the snapshot of step {} could not be used: {}",
                           orders.resume_from(0).shard().step(), error.what()));
    return std::nullopt;
  }
}

Milliseconds time_without_checkpoint(const Run& run, CheckpointName newest) {
  std::error_code is_gone;  // then the time is the earliest there is
  const fs::file_time_type since =
      fs::last_write_time(newest.generation != 0 ? run.checkpoints() / newest.to_string()
                                                 : owner_file(run.checkpoints().parent_path()),
                          is_gone);
  const auto in_ms = [](fs::file_time_type time) {
    return std::chrono::floor<Milliseconds>(time.time_since_epoch());
  };
  return std::clamp<Milliseconds>(in_ms(fs::file_time_type::clock::now()) - in_ms(since), {},
                                  std::chrono::days(365));
}

}  // namespace

Restored restore(const Run& run, LiveState& live) {
  std::vector<CheckpointName> names;
  if (run.is_leader()) {
    remove_drafts(run.checkpoints(), {run.generation.number(), 0});
    names = list_checkpoints(run.checkpoints());
  }
  names.emplace_back();  // generation 0 ends the list
  CheckpointName name = run.groups.gather(names[0])[0];

  if (const std::optional<LiveState::Resumption> resumption = live.resume(run)) {
    return {.manifest = resumption->manifest,
            .source = fmt::format("step {} in the memory of {}", resumption->manifest.step,
                                  count_of(resumption->survivors, "surviving rank")),
            .unsaved_for = time_without_checkpoint(run, name),
            .survivor = resumption->first_survivor};
  }
  const int64_t live_step = live.step();
  live.remove_label();
  const bool has_snapshot = !run.start.snapshots().resume_from().empty();
  if (has_snapshot) {
    const std::optional<Manifest> manifest = try_snapshot(run, live_step, name);
    if (run.groups.all_agree(manifest.has_value())) {
      return {.manifest = manifest,
              .source = fmt::format("the snapshot of step {}", manifest->step),
              .unsaved_for = time_without_checkpoint(run, name)};
    }
  }
  if (has_snapshot || live_step > 0) run.state.clear();  // a fresh start needs the zeros back
  std::set<CheckpointName> damaged;
  while (name.generation != 0) {
    const std::optional<Manifest> manifest = try_checkpoint(run, name);
    if (run.groups.all_agree(manifest.has_value()))
      return {manifest, fmt::format("the checkpoint of step {}", name.step), name, damaged};
    damaged.insert(name);
    name = run.groups.gather(run.is_leader() ? names[damaged.size()] : CheckpointName())[0];
  }
  if (damaged.empty()) return {};
  refuse_damaged_checkpoints(run.start.job().output());
}

}  // namespace tlcoord
