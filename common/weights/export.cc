#include "common/weights/export.h"

#include <algorithm>

#include "common/model/model_config.h"
#include "common/weights/checkpoint_folder.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "common/weights/lora_weights.h"

namespace tlcoord {
namespace {

constexpr const char* kConfigName = "config.json";
constexpr int64_t kMaxConfigBytes = 16 << 20;

bool has_content(const fs::path& path, const std::string& content) {
  return fs::is_regular_file(path) && File::open_to_read(path).read_at(0, std::ssize(content) + 1) == content;
}

// Newest first.
std::vector<fs::path> find_checkpoints(const fs::path& source) {
  if (is_checkpoint(source)) return {source};
  std::vector<fs::path> found;
  for (const fs::path& folder : {source, source / "checkpoints"}) {
    for (const CheckpointName name : list_checkpoints(folder)) found.push_back(folder / name.to_string());
  }
  if (!found.empty()) return found;
  throw InputError("{} is not a checkpoint; give a job's output folder, or a folder under its checkpoints/",
                   source.string());
}

void write_other_files(const ModelFiles& files, const fs::path& folder, OtherFiles other_files) {
  for (const auto& [name, content] : files) {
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

// Transformers converts the weights to the type in config.json, so even a config that is kept must state the
// new one.
void correct_dtype_in_config(const fs::path& path, DType dtype) {
  if (!path_exists(path)) return;
  const std::string text = read_file(path, kMaxConfigBytes);
  if (const std::string corrected = with_dtype_in_config(text, dtype); corrected != text)
    write_file_atomically(path, corrected);
}

TensorSource model_weights_in(const CheckpointReader& reader, const ExportSettings& settings) {
  const Manifest& manifest = reader.manifest();
  TensorSource saved = std::bind_front(&CheckpointReader::read_weights, &reader);
  if (!is_lora_run(manifest.settings)) return saved;
  const fs::path folder =
      settings.base.empty() ? fs::path(manifest.settings.at(kBaseFolderKey)) : settings.base;
  if (settings.base.empty() && !folder.empty() && !has_pretrained_weights(folder)) {
    throw InputError(
        "a LoRA checkpoint holds only the adapter, and the base model is no longer in {}; give its folder "
        "with --base, "
        "or export with --adapter",
        folder.string());
  }
  const BaseWeights base = open_base_of(manifest.identity, folder, reader.architecture(), settings.threads);
  return merged_weights(reader.architecture(), base.read, std::move(saved), settings.threads);
}

}  // namespace

bool holds_our_export(const fs::path& folder) {
  for (const char* name : {kWeightsName, kAdapterWeightsName}) {
    if (path_exists(folder / name)) return is_our_export(folder / name);
  }
  return !exported_shards(folder).empty();
}

void require_free_for_export(const fs::path& folder, const ModelFiles& files) {
  if (!path_exists(folder) || holds_our_export(folder)) return;
  std::vector<fs::path> paths = {folder / kWeightsName, folder / kWeightsIndexName,
                                 folder / kAdapterWeightsName};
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

void export_model(const fs::path& checkpoint, const fs::path& folder, const ExportSettings& settings) {
  const CheckpointReader reader(checkpoint);
  const v1::Architecture& model = reader.architecture();
  ModelFiles files = reader.model_files();
  const DType dtype = settings.dtype.value_or(dtype_in_config(files.at(kConfigName)));
  files[kConfigName] = with_dtype_in_config(files.at(kConfigName), dtype);
  const TensorSource source = model_weights_in(reader, settings);
  const auto read = [&](const ParameterSpec& tensor, const Box& box, float* out) {
    settings.on_progress();
    source(tensor, box, out);
  };
  const ExportedTensors weights{.tensors = hugging_face_tensors(model),
                                .prefix = weight_names_of(model).prefix,
                                .dtype = dtype,
                                .source = read,
                                .reads_in_bands = model.has_adapters()};
  make_folders(folder);
  remove_unfinished_files(folder);
  // The weights go first: they are what marks the folder as ours.
  write_model_weights(folder, weights, settings.max_shard_bytes, settings.before_commit);
  correct_dtype_in_config(folder / kConfigName, dtype);
  write_other_files(files, folder, settings.other_files);
}

void export_adapter(const fs::path& checkpoint, const fs::path& folder, const ExportSettings& settings) {
  const CheckpointReader reader(checkpoint);
  const SavedAdapter adapter = open_adapter(checkpoint, reader.architecture());
  const PeftBase base = recorded_base(reader.manifest().settings);
  ModelFiles files = reader.model_files();
  files.erase(kConfigName);  // with it, Transformers would take the folder for a whole model
  files[kAdapterConfigName] = peft_config(reader.architecture(), adapter.lora, base);
  make_folders(folder);
  remove_unfinished_files(folder);
  write_weight_file(folder / kAdapterWeightsName, peft_weights(reader.architecture(), base, adapter.read),
                    settings.before_commit);
  write_other_files(files, folder, settings.other_files);
}

fs::path export_checkpoint(const fs::path& source, const fs::path& destination,
                           const std::function<void(const fs::path& checkpoint)>& write,
                           const Notify& notify) {
  const std::vector<fs::path> checkpoints = find_checkpoints(source);
  const bool existed = path_exists(destination);
  if (existed && !(fs::is_directory(destination) && fs::is_empty(destination))) {
    throw InputError("{} already exists and is not an empty folder; export to a new one",
                     destination.string());
  }
  for (size_t i = 0;; ++i) {
    try {
      write(checkpoints[i]);
      return checkpoints[i];
    } catch (const DamagedCheckpoint& error) {
      for (const std::string& name : exported_shards(destination)) fs::remove(destination / name);
      if (!existed) fs::remove(destination);
      if (i + 1 == checkpoints.size()) throw;
      notify(fmt::format("warning: skipping a damaged checkpoint: {}", error.what()));
    }
  }
}

}  // namespace tlcoord
