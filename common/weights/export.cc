#include "common/weights/export.h"

#include "common/weights/checkpoint.h"
#include "common/weights/checkpoint_folder.h"
#include "common/weights/hugging_face.h"

namespace tlcoord {
namespace {

constexpr const char* kWeightsName = "model.safetensors";

// Newest first.
std::vector<fs::path> find_checkpoints(const fs::path& source) {
  if (path_exists(source / "manifest.json")) return {source};
  std::vector<fs::path> found;
  for (const fs::path& folder : {source, source / "checkpoints"}) {
    for (const CheckpointName name : list_checkpoints(folder)) found.push_back(folder / name.to_string());
  }
  if (!found.empty()) return found;
  throw InputError("{} is not a checkpoint; give a job's output folder, or a folder under its checkpoints/",
                   source.string());
}

}  // namespace

void require_free_for_export(const fs::path& folder) {
  if (!path_exists(folder) || is_our_export(folder / kWeightsName)) return;
  if (!fs::is_directory(folder) || path_exists(folder / kWeightsName) ||
      path_exists(folder / "config.json")) {
    throw InputError(
        "the export would overwrite {}, which tlcoord did not write; move it, or choose another output",
        folder.string());
  }
}

void update_model_folder(const fs::path& checkpoint, const fs::path& folder,
                         const std::function<void()>& before_commit) {
  const CheckpointReader reader(checkpoint);
  make_folders(folder);
  remove_unfinished_files(folder);
  // The weights go first: they are what marks the folder as ours.
  replace_file(folder / kWeightsName, [&](File& draft) {
    write_pretrained_weights(draft.path(), reader.architecture(),
                             [&](const LogicalTensor& tensor, const Box& box, float* out) {
                               reader.shards().read(tensor.name, Role::kWeight, box, out);
                             });
    before_commit();
  });
  for (const auto& [name, content] : reader.model_files()) write_file_atomically(folder / name, content);
}

fs::path export_checkpoint(const fs::path& source, const fs::path& destination, const Notify& notify) {
  const std::vector<fs::path> checkpoints = find_checkpoints(source);
  const bool existed = path_exists(destination);
  if (existed && !(fs::is_directory(destination) && fs::is_empty(destination))) {
    throw InputError("{} already exists and is not an empty folder; export to a new one",
                     destination.string());
  }
  for (size_t i = 0;; ++i) {
    try {
      update_model_folder(checkpoints[i], destination, [] {});
      return checkpoints[i];
    } catch (const DamagedCheckpoint& error) {
      if (!existed) fs::remove(destination);
      if (i + 1 == checkpoints.size()) throw;
      notify(fmt::format("warning: skipping a damaged checkpoint: {}", error.what()));
    }
  }
}

}  // namespace tlcoord
