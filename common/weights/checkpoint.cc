#include "common/weights/checkpoint.h"

#include <cmath>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/model/lora.h"
#include "common/model/model_config.h"
#include "common/weights/checkpoint_folder.h"
#include "common/weights/lora_run.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

// A checkpoint has no subfolders, so a model file that lies in one has this in its name.
constexpr std::string_view kSlash = "%2F";

std::string path_in_model(const std::string& name) {
  const size_t slash = name.find(kSlash);
  if (slash != std::string::npos && slash > 0 && name[0] != '.')
    return name.substr(0, slash) + '/' + name.substr(slash + kSlash.size());
  return name;
}

}  // namespace

std::string shard_name(int rank) { return fmt::format("rank-{:05}.safetensors", rank); }

fs::path commit_checkpoint(const fs::path& checkpoints, Manifest manifest, const ModelFiles& files,
                           const std::function<void()>& before_commit) {
  const CheckpointName name{manifest.generation, manifest.step};
  const fs::path draft = checkpoints / name.draft();
  for (const auto& [path, content] : files) {
    const std::string flat = join(split(path, '/'), kSlash);
    write_file(draft / flat, content);
    manifest.model_files.push_back({flat, std::ssize(content), to_hex(checksum(content))});
  }
  write_manifest(draft, manifest);
  sync_folder(draft);
  before_commit();
  move_folder(draft, checkpoints / name.to_string());
  sync_folder(checkpoints.parent_path());
  return checkpoints / name.to_string();
}

bool is_checkpoint(const fs::path& folder) {
  return !folder.empty() && path_exists(folder / "manifest.json");
}

bool all_finite(std::span<const float> values) {
  int flawed = 0;
  const float* data = values.data();
#pragma omp simd reduction(| : flawed)
  for (size_t i = 0; i < values.size(); ++i) flawed |= std::isfinite(data[i]) ? 0 : 1;
  return flawed == 0;
}

CheckpointReader::CheckpointReader(const fs::path& checkpoint)
    : manifest_(read_manifest(checkpoint)), shards_(checkpoint) {
  const auto check = [&](const Manifest::Entry& entry, std::string_view summed) {
    if (to_hex(checksum(summed)) != entry.checksum)
      throw DamagedCheckpoint("{}: its checksum does not match", (checkpoint / entry.name).string());
  };
  parse_checkpoint_part([&] {
    for (const auto* entries : {&manifest_.model_files, &manifest_.shards}) {
      for (const Manifest::Entry& entry : *entries) {
        const File file = File::open_to_read(checkpoint / entry.name);
        if (file.size() != entry.bytes)
          throw DamagedCheckpoint("{}: it has {} bytes, not {}", file.path().string(), file.size(),
                                  entry.bytes);
      }
    }
    for (const Manifest::Entry& entry : manifest_.model_files) {
      check(entry, model_files_[path_in_model(entry.name)] = read_file(checkpoint / entry.name, entry.bytes));
    }
    for (const Manifest::Entry& entry : manifest_.shards) {
      check(entry, shards_.add(map_shard(File::open_to_read(checkpoint / entry.name))).header);
    }
  });
  v1::ModelSource model;
  model.set_path(checkpoint);
  model.set_config_json(model_files_["config.json"]);
  architecture_ = parse_model_config(model).architecture;
  if (is_lora_run(manifest_.settings))
    architecture_ =
        with_adapters(std::move(architecture_), recorded_lora(manifest_.settings), DType::kFloat32);
}

}  // namespace tlcoord
