// The save step. A snapshot's shards have the format of a checkpoint's, so it only checks and copies them,
// and needs neither a device nor a plan.

#include "common/base/hash.h"
#include "common/base/parallel.h"
#include "common/output/claims.h"
#include "common/output/output_folder.h"
#include "common/output/prepared_files.h"
#include "common/output/rehearsal.h"
#include "common/output/run_record.h"
#include "common/spec/job_sizes.h"
#include "common/weights/checkpoint_folder.h"
#include "worker/engine/checkpoint/snapshot_reader.h"
#include "worker/engine/errand/errand.h"
#include "worker/engine/errand/sizes.h"
#include "worker/engine/train/metrics_file.h"

namespace tlcoord {
namespace {

constexpr int kMostThreads = 8;

Manifest::Entry copy_shard(ShardSource& shard, const fs::path& path, const Notify& on_progress) {
  const SafetensorsIndex index = shard.read_index();
  File file = File::create(path);
  const int64_t header_bytes = std::ssize(index.header);
  file.write(std::string(bytes_of(&header_bytes, 1)) + index.header);
  std::map<int64_t, std::string> names_by_offset;
  for (const auto& [name, entry] : index.entries) {
    if (!entry.extent.empty()) names_by_offset[entry.extent.begin] = name;
  }
  for (const auto& tensor : names_by_offset) {
    const std::string& name = tensor.second;
    RunningChecksum sum;
    shard.read(index.entries.at(name).extent, [&](std::string_view block) {
      if (!all_finite({reinterpret_cast<const float*>(block.data()), block.size() / sizeof(float)}))
        throw InputError("'{}' is not finite", name);
      sum.add(block);
      file.write(block);
      on_progress("writing " + path.parent_path().string());
    });
    if (to_hex(sum.value()) != stated_checksum(index, name))
      throw DamagedCheckpoint("{}: the checksum of '{}' does not match", shard.name(), name);
  }
  file.sync();
  return {path.filename(), file.size(), to_hex(checksum(index.header))};
}

CheckpointName newest_in(const fs::path& checkpoints) {
  const std::vector<CheckpointName> names = list_checkpoints(checkpoints);
  return names.empty() ? CheckpointName() : names.front();
}

// A checkpoint can be damaged if the save step of a node that was declared lost kept running beside its
// replacement.
void remove_if_damaged(const fs::path& checkpoint) {
  try {
    if (path_exists(checkpoint)) const CheckpointReader whole(checkpoint);
  } catch (const DamagedCheckpoint&) {
    fs::remove_all(checkpoint);
  }
}

// The checkpoint gets the snapshot's generation, so that a later attempt still prefers the snapshot, which is
// quicker to read.
void save_snapshot(const v1::Job& job, const v1::SaveOrders& orders, const Notify& on_progress) {
  const fs::path checkpoints = fs::path(job.output()) / "checkpoints";
  const std::vector<std::unique_ptr<ShardSource>> shards = open_snapshot(orders.snapshots());
  if (shards.empty()) return;
  Manifest manifest = manifest_in(shards[0]->read_index(), shards[0]->name(),
                                  orders.snapshots().resume_from(0).shard().step());
  const CheckpointName name{manifest.generation, manifest.step};
  remove_if_damaged(checkpoints / name.to_string());
  if (name <= newest_in(checkpoints)) return;

  const CheckpointName all_drafts{name.generation + 1, 0};
  remove_drafts(checkpoints, all_drafts);
  make_folders(checkpoints);
  int64_t bytes = 0;
  for (const auto& shard : shards) bytes += shard->size();
  require_free_space(job.output(), bytes, "a checkpoint");
  try {
    make_folders(checkpoints / name.draft());
    manifest.shards.resize(shards.size());
    for_each_in_parallel(std::ssize(shards), kMostThreads, [&](int64_t index, int /*thread*/) {
      manifest.shards[index] =
          copy_shard(*shards[index], checkpoints / name.draft() / shard_name(index), on_progress);
    });
    commit_checkpoint(checkpoints, manifest, read_prepared_model_files(job),
                      [&] { require_ownership(job.output(), orders.preparation().claim()); });
  } catch (const Error&) {
    remove_drafts(checkpoints, all_drafts);
    throw;
  }
}

void note_divergence(const fs::path& output, int64_t first_bad_step) {
  set_diverged_checkpoints_aside(output / "checkpoints", first_bad_step);
  std::optional<RunRecord> record = read_run_record(output);
  if (!record) return;
  record->has_diverged = true;
  write_run_record(output, *record);
}

void rehearse_next_write(const v1::Job& job, int64_t saved_step) {
  rehearse_saving(job.output());
  if (saved_step == training_steps(job))
    return require_free_space(job.output(), export_bytes(job), "the exported model");
  require_free_space(job.output(), checkpoint_bytes(job), "a checkpoint");
}

}  // namespace

void save_job(const v1::Errand& errand, const Notify& on_progress, v1::ErrandResult& result) {
  const v1::Job& job = errand.job();
  const v1::SaveOrders& orders = errand.save();
  const fs::path output = job.output();
  on_progress("looking at " + output.string());
  require_ownership(output, orders.preparation().claim());
  const auto note_newest = [&] { result.set_checkpoint_step(newest_in(output / "checkpoints").step); };
  note_newest();

  // Each part is tried, since some storage refuses only one of them.
  std::exception_ptr first_error;
  const auto attempt = [&](const std::function<void()>& part) {
    try {
      part();
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  };
  if (orders.first_bad_step() != 0) attempt([&] { note_divergence(output, orders.first_bad_step()); });
  attempt([&] { save_snapshot(job, orders, on_progress); });
  attempt([&] { append_unwritten_metrics(output, orders.unwritten_metrics()); });
  note_newest();
  std::vector<std::string> lines(orders.log_lines().begin(), orders.log_lines().end());
  if (!first_error && result.checkpoint_step() > 0)
    lines.push_back(fmt::format("the newest checkpoint is of step {}", result.checkpoint_step()));
  attempt([&] { log_run(output, orders.preparation().claim(), lines); });
  if (first_error) std::rethrow_exception(first_error);
  if (orders.rehearses()) rehearse_next_write(job, result.checkpoint_step());
}

}  // namespace tlcoord
