#include "common/weights/export.h"

#include "common/weights/checkpoint_folder.h"
#include "common/weights/hugging_face.h"

namespace tlcoord {
namespace {

constexpr const char* kWeightsName = "model.safetensors";

bool has_content(const fs::path& path, const std::string& content) {
  return fs::is_regular_file(path) && File::open_to_read(path).read_at(0, std::ssize(content) + 1) == content;
}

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

bool holds_our_export(const fs::path& folder) { return is_our_export(folder / kWeightsName); }

void require_free_for_export(const fs::path& folder, const ModelFiles& files) {
  if (!path_exists(folder) || holds_our_export(folder)) return;
  std::vector<fs::path> paths = {folder / kWeightsName, folder / "model.safetensors.index.json"};
  for (const auto& [name, content] : files) {
    // One that is the same does no harm, as when only the weights were deleted.
    if (!has_content(folder / name, content)) paths.push_back(folder / name);
  }
  if (!fs::is_directory(folder)) paths = {folder};
  if (const auto taken = std::ranges::find_if(paths, path_exists); taken != paths.end()) {
    throw InputError(
        "the export would overwrite {}, which tlcoord did not write; move it, or choose another output",
        taken->string());
  }
}

void update_model_folder(const fs::path& checkpoint, const fs::path& folder, OtherFiles other_files,
                         const std::function<void()>& before_commit) {
  const CheckpointReader reader(checkpoint);
  make_folders(folder);
  remove_unfinished_files(folder);
  // The weights go first: they are what marks the folder as ours.
  replace_file(folder / kWeightsName, [&](File& draft) {
    write_pretrained_weights(draft.path(), reader.architecture(),
                             [&](const ParameterSpec& tensor, const Box& box, float* out) {
                               reader.shards().read(tensor.name, Role::kWeight, box, out);
                             });
    before_commit();
  });
  for (const auto& [name, content] : reader.model_files()) {
    if (path_exists(folder / name)) {
      if (other_files == OtherFiles::kKeep || has_content(folder / name, content)) continue;
      std::string backup = name + ".bak";
      while (path_exists(folder / backup)) backup += ".bak";
      rename_durably(folder / name, folder / backup);
    }
    make_folders((folder / name).parent_path());
    write_file_atomically(folder / name, content);
  }
}

void export_result(const fs::path& checkpoint, const fs::path& folder,
                   const std::function<void()>& before_commit) {
  update_model_folder(checkpoint, folder, OtherFiles::kReplace, before_commit);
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
      update_model_folder(checkpoints[i], destination, OtherFiles::kReplace, [] {});
      return checkpoints[i];
    } catch (const DamagedCheckpoint& error) {
      if (!existed) fs::remove(destination);
      if (i + 1 == checkpoints.size()) throw;
      notify(fmt::format("warning: skipping a damaged checkpoint: {}", error.what()));
    }
  }
}

}  // namespace tlcoord
