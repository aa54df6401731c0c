#include "worker/engine/checkpoint/restore.h"

#include "common/base/text.h"
#include "common/spec/model_config.h"
#include "worker/engine/checkpoint/snapshot_reader.h"

namespace tlcoord {
namespace {

std::vector<std::string> run_differences(const RunIdentity& saved, const RunIdentity& given) {
  std::vector<std::string> differences;
  const auto compare = [&](const char* key, auto before, auto now) {
    if (before != now) differences.push_back(fmt::format("{} {}, not {}", key, before, now));
  };
  if (saved.initial_weights != given.initial_weights)
    differences.emplace_back("another model to start from (model.path)");
  if (saved.data != given.data) differences.emplace_back("other data (data.train or data.tokenizer)");
  compare("train.seed", saved.seed, given.seed);
  compare("data.shuffle", saved.shuffle, given.shuffle);
  compare("data.sequence_length", saved.sequence_length, given.sequence_length);
  compare("train.global_batch_size", saved.global_batch_size, given.global_batch_size);
  return differences;
}

void require_same_run(const Run& run, const Manifest& manifest, const v1::Architecture& model) {
  std::vector<std::string> differences = run_differences(manifest.identity, run.identity);
  const std::vector<std::string> in_model = architecture_differences(model, run.plan.architecture());
  if (!in_model.empty()) differences.push_back(fmt::format("another model ({})", join(in_model, "; ")));
  if (!differences.empty()) {
    throw InputError(
        "the steps so far in {} were made with {}; restore that to resume, or choose another output",
        run.start.job().output(), join(differences, ", and "));
  }
  if (const int64_t steps = run.start.job().train().steps(); manifest.step > steps) {
    throw InputError(
        "{} already holds step {}, past train.steps, {}; raise train.steps or choose another output",
        run.checkpoints().string(), manifest.step, steps);
  }
}

std::optional<Manifest> try_checkpoint(const Run& run, CheckpointName name) {
  try {
    const CheckpointReader reader(run.checkpoints() / name.to_string());
    require_same_run(run, reader.manifest(), reader.architecture());
    run.parameters.load(reader.shards(), reader.manifest().residuals == residuals_fingerprint(run.plan),
                        run.start.threads());
    return reader.manifest();
  } catch (const DamagedCheckpoint& error) {
    run.notify(
        fmt::format("warning: skipping the damaged checkpoint of step {}: {}", name.step, error.what()));
    return std::nullopt;
  }
}

std::optional<Manifest> try_snapshot(const Run& run, CheckpointName newest_checkpoint) {
  const v1::SnapshotOrders& orders = run.start.snapshots();
  try {
    const SnapshotReader reader(orders);
    const CheckpointName name{reader.manifest().generation, reader.manifest().step};
    // A generation that is not below ours belongs to an output folder that has since been removed.
    if (name < newest_checkpoint || name.generation >= run.generation.number()) return std::nullopt;
    run.parameters.load(reader.shards(), reader.manifest().residuals == residuals_fingerprint(run.plan),
                        run.start.threads());
    return reader.manifest();
  } catch (const Error& error) {
    run.notify(fmt::format("warning: the snapshot of step {} could not be used: {}",
                           orders.resume_from(0).shard().step(), error.what()));
    return std::nullopt;
  }
}

Milliseconds time_without_checkpoint(const Run& run, CheckpointName newest) {
  std::error_code is_gone;  // then the time is the earliest there is
  const fs::file_time_type since = fs::last_write_time(
      newest.generation != 0 ? run.checkpoints() / newest.to_string() : run.generation.claim_path(1),
      is_gone);
  const auto in_ms = [](fs::file_time_type time) {
    return std::chrono::floor<Milliseconds>(time.time_since_epoch());
  };
  return std::clamp<Milliseconds>(in_ms(fs::file_time_type::clock::now()) - in_ms(since), {},
                                  std::chrono::days(365));
}

}  // namespace

Restored restore(const Run& run) {
  std::vector<CheckpointName> names;
  if (run.is_leader()) {
    remove_drafts(run.checkpoints(), {run.generation.number(), 0});
    names = list_checkpoints(run.checkpoints());
  }
  names.emplace_back();  // generation 0 ends the list
  CheckpointName name = run.groups.gather(names[0])[0];

  if (!run.start.snapshots().resume_from().empty()) {
    const std::optional<Manifest> manifest = try_snapshot(run, name);
    if (run.groups.all_agree(manifest.has_value())) {
      require_same_run(run, *manifest, run.plan.architecture());
      return {.manifest = manifest,
              .source = fmt::format("the snapshot of step {}", manifest->step),
              .unsaved_for = time_without_checkpoint(run, name)};
    }
    run.parameters.clear();  // a fresh start needs the zeros back
  }
  std::set<CheckpointName> damaged;
  while (name.generation != 0) {
    const std::optional<Manifest> manifest = try_checkpoint(run, name);
    if (run.groups.all_agree(manifest.has_value()))
      return {manifest, fmt::format("the checkpoint of step {}", name.step), name, damaged};
    damaged.insert(name);
    name = run.groups.gather(run.is_leader() ? names[damaged.size()] : CheckpointName())[0];
  }
  if (damaged.empty()) return {};
  throw InputError(
      "every checkpoint in {} is damaged; restore one from a copy, or remove the folder to start afresh",
      run.checkpoints().string());
}

}  // namespace tlcoord
