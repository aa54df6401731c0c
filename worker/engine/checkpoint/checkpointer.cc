#include "worker/engine/checkpoint/checkpointer.h"

#include <unistd.h>

#include <span>

#include "common/base/hash.h"
#include "common/base/log.h"
#include "common/output/best_checkpoint.h"
#include "common/output/output_folder.h"
#include "common/plan/settings.h"
#include "common/spec/job_model.h"
#include "common/spec/output_names.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/model.proto.h"
#include "proto/snapshot.proto.h"
#include "worker/engine/runtime/diverged.h"

namespace tlcoord {
namespace {

constexpr int64_t kWriteBytes = 32 << 20;
constexpr int64_t kPageBytes = 4096;

// Filling the page cache would slow training more than any other part of a save, so whole pages are written
// with O_DIRECT where the file system allows it. The rest is written normally, which also reports any error.
void copy_to_disk(const File& staged, File& file, const std::stop_token& abort) {
  const MappedFile mapped(staged);
  const std::string_view bytes = mapped.bytes();
  const int flags = fcntl(file.fd(), F_GETFL);
  int64_t done = 0;
  if (fcntl(file.fd(), F_SETFL, flags | O_DIRECT) == 0) {
    while (const int64_t count =
               std::min(kWriteBytes, (std::ssize(bytes) - done) / kPageBytes * kPageBytes)) {
      throw_if_aborted(abort);
      if (pwrite(file.fd(), &bytes[done], count, done) != count) break;
      done += count;
      mapped.release_pages();
    }
    fcntl(file.fd(), F_SETFL, flags);
  }
  for (; done < std::ssize(bytes); done += kWriteBytes) {
    throw_if_aborted(abort);
    file.write_at(done, bytes.substr(done, kWriteBytes));
    mapped.release_pages();
  }
}

// The first check keeps a deleted output folder from being made anew. The second is for a rank that was
// paused after the first: its successor has already removed old drafts, and would never remove this one.
void make_draft(const fs::path& draft, const GenerationClaim& generation) {
  generation.require_current();
  make_folders(draft);
  try {
    generation.require_current();
  } catch (const Error&) {
    std::error_code not_empty;
    fs::remove(draft, not_empty);
    throw;
  }
}

}  // namespace

Checkpointer::Checkpointer(const Run& run, ModelFiles model_files, const Restored& restored)
    : run_(run),
      model_files_(std::move(model_files)),
      writer_(run.device, is_on_gpus(run.plan), run.state, {run.state.ownership(), {}}, run.start.threads()),
      may_prune_(restored.checkpoint.generation != 0),
      damaged_(restored.damaged),
      newest_(restored.checkpoint),
      newest_has_settings_(restored.manifest && !restored.manifest->settings.empty()) {
  if (!run.start.snapshots().stages_checkpoints()) return;
  staging_ = File::in_memory("the checkpoint's copy in memory");
  pinning_ = std::async(std::launch::async, [this] { writer_.pin(*staging_, run_.notify); });
}

void Checkpointer::begin_save(int64_t step, bool is_last, std::function<void()> first) {
  TL_ASSERT(!shard_.is_started());
  await_folder_work();
  run_.groups.await_all();
  saving_ = run_.manifest(step);
  const bool is_staged = staging_ && !is_last;
  shard_.start([this, step, is_staged, first = std::move(first)](const auto& copied) {
    try {
      const Written written = write_own_shard(step, is_staged, copied);
      first();
      return written;
    } catch (const FileError& error) {
      warn_of(step, error);
      return Written{.error = error.code()};
    }
  });
}

Checkpointer::Written Checkpointer::write_own_shard(int64_t step, bool is_staged,
                                                    const std::function<void()>& copied) {
  const auto create_on_disk = [&] {
    const fs::path draft = run_.checkpoints() / CheckpointName{run_.generation.number(), step}.draft();
    make_draft(draft, run_.generation);
    return File::create(draft / shard_name(run_.start.rank()));
  };
  const auto require_finite = [step](const ShardLayout::Entry& entry, std::span<const float> values) {
    if (all_finite(values)) return;
    throw DivergedError("{} is not finite after step {}",
                        entry.role == Role::kResidual ? "a residual" : entry.owned.name, step);
  };
  if (pinning_.valid()) pinning_.get();
  std::optional<File> file = is_staged ? std::nullopt : std::optional(create_on_disk());
  const uint64_t checksum =
      writer_.write(is_staged ? *staging_ : *file, {}, {copied, require_finite, run_.groups.abort});
  if (is_staged) {
    file = create_on_disk();
    copy_to_disk(*staging_, *file, run_.groups.abort);
  }
  file->sync();
  return {file->size(), checksum};
}

void Checkpointer::finish_save() {
  if (!shard_.is_started()) return;
  const std::vector<Written> shards = run_.groups.gather(shard_.finish());
  may_prune_ = true;
  in_background([this, manifest = saving_, shards] {
    const auto refused = std::ranges::find_if(shards, [](const Written& shard) { return shard.error != 0; });
    try {
      if (refused == shards.end()) return commit(manifest, shards);
      refusal_ = FileError("write to", run_.checkpoints(), refused->error).what();
    } catch (const FileError& error) {
      warn_of(manifest.step, error);
      refusal_ = error.what();
    }
    remove_drafts(run_.checkpoints(), {manifest.generation, manifest.step + 1});
  });
}

void Checkpointer::commit(Manifest manifest, const std::vector<Written>& shards) {
  for (int rank = 0; rank < std::ssize(shards); ++rank)
    manifest.shards.push_back({shard_name(rank), shards[rank].bytes, to_hex(shards[rank].checksum)});
  const fs::path path = commit_checkpoint(run_.checkpoints(), manifest, model_files_,
                                          [&] { run_.generation.require_current(); });
  newest_ = {manifest.generation, manifest.step};
  has_committed_ = true;
  log::info("saved {}", path.string());
}

bool Checkpointer::await_commit_of(int64_t step) {
  await_folder_work();
  return run_.groups.all_agree(!run_.is_leader() || newest_.step == step);
}

void Checkpointer::prune(int64_t first_bad_step) {
  if (!std::exchange(may_prune_, false)) return;
  in_background([this, first_bad_step] {
    run_.generation.require_current();
    prune_checkpoints(run_.checkpoints(), newest_, run_.start.job().fault_tolerance().keep_checkpoints(),
                      damaged_, first_bad_step,
                      find_best_checkpoint(run_.checkpoints(), run_.record).value_or(BestCheckpoint()).name);
  });
}

void Checkpointer::in_background(std::function<void()> work) {
  if (!run_.is_leader()) return;
  folder_work_ = std::async(
      std::launch::async, [this, earlier = std::move(folder_work_), work = std::move(work)]() mutable {
        if (earlier.valid()) earlier.get();
        try {
          work();
        } catch (const FileError& error) {
          run_.notify(fmt::format("warning: old checkpoints were not removed: {}", error.what()));
        }
      });
}

void Checkpointer::await_folder_work() {
  if (folder_work_.valid()) folder_work_.get();
}

void Checkpointer::warn_of(int64_t step, const FileError& error) const {
  run_.notify(fmt::format("warning: step {} was not saved: {}", step, error.what()));
}

void Checkpointer::export_best(const ExportSettings& settings) const {
  const int64_t last_loss = run_.milestone.validation_loss_billionths;
  const std::optional<BestCheckpoint> best = find_best_checkpoint(run_.checkpoints(), run_.record);
  const fs::path output = run_.start.job().output();
  if (!best || best->loss_billionths >= last_loss) {
    if (settings.other_files == OtherFiles::kKeep) return;  // nothing was trained since the last export
    if (const fs::path aside = set_aside(output, {.output_files = {kBestName}}); !aside.empty())
      run_.notify(fmt::format("best/ is outdated, and is now in {}", aside.string()));
    return;
  }
  const auto exporter = has_frozen_weights(run_.plan) ? export_adapter : tlcoord::export_model;
  require_free_for_export(output / kBestName, model_files_);
  try {
    exporter(run_.checkpoints() / best->name.to_string(), output / kBestName, settings);
  } catch (const DamagedCheckpoint& error) {
    run_.notify(fmt::format("warning: the best checkpoint was not exported: {}", error.what()));
    return;
  }
  run_.notify(
      fmt::format("step {} had the lowest validation loss, {:.4f} against {:.4f} at the end, and is in {}",
                  best->name.step, static_cast<double>(best->loss_billionths) / 1e9,
                  static_cast<double>(last_loss) / 1e9, (output / kBestName).string()));
}

void Checkpointer::export_model(const std::function<void()>& on_progress) const {
  if (!run_.is_leader()) return;
  const v1::Job& job = run_.start.job();
  const fs::path output = job.output();
  const RunRecord earlier = read_run_record(output).value_or(RunRecord());
  const bool is_repeat = !has_committed_ && earlier.exported_step == newest_.step;
  const ExportSettings settings{.dtype = dtype_in_config(model_files_.at("config.json")),
                                .base = job.model().path(),
                                .other_files = is_repeat ? OtherFiles::kKeep : OtherFiles::kReplace,
                                .threads = run_.start.threads(),
                                .before_commit = [&] { run_.generation.require_current(); },
                                .on_progress = on_progress};
  const auto write = [&](const char* name, const auto& exporter) {
    require_free_for_export(output / name, model_files_);
    exporter(run_.checkpoints() / newest_.to_string(), output / name, settings);
    log::info("exported {}", (output / name).string());
  };
  if (has_frozen_weights(run_.plan)) write(kAdapterName, export_adapter);
  if (exports_model(job)) {
    write(kModelName, tlcoord::export_model);
  } else if (!is_repeat && holds_our_export(output / kModelName)) {
    const fs::path aside = output / fmt::format("model-step-{}", earlier.exported_step);
    move_folder(output / kModelName, aside);
    run_.notify(fmt::format("the merged model of an earlier step is now in {}", aside.string()));
  }
  export_best(settings);
  RunRecord record = run_.record;
  // The last validation loss stays in the metrics, even if this job names no such data.
  if (const auto measured = earlier.settings.find(kValidationDataKey);
      is_repeat && measured != earlier.settings.end())
    record.settings.insert(*measured);
  record.exported_step = newest_.step;
  if (has_committed_ || newest_has_settings_) write_run_record(output, record);
}

}  // namespace tlcoord
