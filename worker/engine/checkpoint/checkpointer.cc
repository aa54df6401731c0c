#include "worker/engine/checkpoint/checkpointer.h"

#include <cmath>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/plan/precision.h"
#include "common/spec/model_config.h"
#include "common/weights/export.h"

namespace tlcoord {
namespace {

bool all_finite(std::span<const float> values) {
  int flawed = 0;
#pragma omp simd reduction(| : flawed)
  for (size_t i = 0; i < values.size(); ++i)
    flawed |= std::isfinite(values[i]) ? 0 : 1;  // NOLINT(modernize-loop-convert)
  return flawed == 0;
}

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

}  // namespace

Checkpointer::Checkpointer(Setup setup)
    : setup_(std::move(setup)), folder_(fs::path(setup_.job.output()) / "checkpoints") {}

std::optional<Manifest> Checkpointer::restore(Parameters& parameters) {
  std::vector<CheckpointName> names;
  if (is_leader()) {
    remove_drafts(folder_, {setup_.generation.number(), 0});
    names = list_checkpoints(folder_);
  }
  names.emplace_back();  // generation 0 ends the list
  for (size_t i = 0;; ++i) {
    current_ = setup_.groups.gather(is_leader() ? names[i] : CheckpointName())[0];
    if (current_.generation == 0) break;
    std::optional<Manifest> manifest = try_restore(current_, parameters);
    may_prune_ = setup_.groups.all_agree(manifest.has_value());
    if (may_prune_) return manifest;
    damaged_.insert(current_);
  }
  if (damaged_.empty()) return std::nullopt;
  throw InputError(
      "every checkpoint in {} is damaged; restore one from a copy, or remove the folder to start afresh",
      folder_.string());
}

std::optional<Manifest> Checkpointer::try_restore(CheckpointName name, Parameters& parameters) const {
  try {
    const CheckpointReader reader(folder_ / name.to_string());
    require_same_run(reader);
    for (const Role role : kRoles) {
      parameters.load(role, [&](const LogicalTensor& tensor, const Box& box, float* out) {
        reader.read(tensor, role, box, out);
      });
    }
    return reader.manifest();
  } catch (const DamagedCheckpoint& error) {
    setup_.notify(
        fmt::format("warning: skipping the damaged checkpoint of step {}: {}", name.step, error.what()));
    return std::nullopt;
  }
}

void Checkpointer::require_same_run(const CheckpointReader& reader) const {
  std::vector<std::string> differences = run_differences(reader.manifest().identity, setup_.identity);
  const std::vector<std::string> in_model =
      architecture_differences(reader.architecture(), setup_.plan.architecture());
  if (!in_model.empty()) differences.push_back(fmt::format("another model ({})", join(in_model, "; ")));
  if (!differences.empty()) {
    throw InputError(
        "the checkpoints in {} were made with {}; restore that to resume, or choose another output",
        folder_.string(), join(differences, ", and "));
  }
  if (reader.manifest().step > setup_.job.train().steps()) {
    throw InputError(
        "{} already holds step {}, past train.steps, {}; raise train.steps or choose another output",
        folder_.string(), reader.manifest().step, setup_.job.train().steps());
  }
}

bool Checkpointer::save(const Parameters& parameters, int64_t step, const std::function<void()>& first) {
  const CheckpointName name{setup_.generation.number(), step};
  const fs::path draft = folder_ / name.draft();
  struct Written {
    int64_t bytes;
    std::array<char, 16> checksum;
  };
  Written mine{};
  bool saved = all_wrote(step, [&] {
    first();
    make_folders(draft);
    const Manifest::Entry entry = write_own_shard(draft, parameters, step);
    mine.bytes = entry.bytes;
    entry.checksum.copy(mine.checksum.data(), mine.checksum.size());
  });
  if (saved) {
    std::vector<Manifest::Entry> shards;
    for (const Written& written : setup_.groups.gather(mine)) {
      shards.push_back({shard_name(static_cast<int>(shards.size())),
                        written.bytes,
                        {written.checksum.begin(), written.checksum.end()}});
    }
    saved = all_wrote(step, [&] {
      if (is_leader()) commit(name, std::move(shards));
    });
  }
  if (saved) current_ = name;
  may_prune_ |= saved;
  if (!saved && is_leader()) remove_drafts(folder_, {name.generation, step + 1});
  return saved;
}

bool Checkpointer::all_wrote(int64_t step, const std::function<void()>& write) const {
  bool wrote = true;
  try {
    write();
  } catch (const FileError& error) {
    setup_.notify(fmt::format("warning: step {} was not saved: {}", step, error.what()));
    wrote = false;
  }
  return setup_.groups.all_agree(wrote);
}

Manifest::Entry Checkpointer::write_own_shard(const fs::path& draft, const Parameters& parameters,
                                              int64_t step) const {
  std::vector<float> staging;
  return write_shard(
      draft, setup_.groups.world->rank(), parameters.layout(), [&](const Piece& piece, Role role) {
        staging.resize(piece.box.elements());
        setup_.device.download(parameters.state(piece, role), staging.data());
        if (!all_finite(staging)) {
          throw DivergedError("{} is not finite after step {}, so it was not saved; lower train.optimizer.lr",
                              piece.tensor.name, step);
        }
        return std::span<const float>(staging);
      });
}

void Checkpointer::commit(CheckpointName name, std::vector<Manifest::Entry> shards) const {
  const fs::path draft = folder_ / name.draft();
  write_manifest(draft, {.step = name.step,
                         .generation = name.generation,
                         .identity = setup_.identity,
                         .mesh = Mesh::of(setup_.plan),
                         .micro_batch_size = setup_.plan.micro_batch_size(),
                         .precision = precision_name(setup_.plan),
                         .shards = std::move(shards),
                         .model_files = write_model_files(draft, setup_.model_files)});
  sync_folder(draft);
  setup_.generation.require_current();
  rename_durably(draft, folder_ / name.to_string());
  sync_folder(folder_.parent_path());
  log::info("saved {}", (folder_ / name.to_string()).string());
}

void Checkpointer::prune() {
  if (!is_leader() || !std::exchange(may_prune_, false)) return;
  setup_.generation.require_current();
  try {
    prune_checkpoints(folder_, current_, setup_.job.fault_tolerance().keep_checkpoints(), damaged_);
  } catch (const FileError& error) {
    setup_.notify(fmt::format("warning: old checkpoints were not removed: {}", error.what()));
  }
}

void Checkpointer::export_model() const {
  if (!is_leader()) return;
  const fs::path model = folder_.parent_path() / "model";
  update_model_folder(folder_ / current_.to_string(), model, [&] { setup_.generation.require_current(); });
  log::info("exported {}", model.string());
}

}  // namespace tlcoord
