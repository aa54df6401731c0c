#include "common/weights/export.h"

#include "common/base/hash.h"
#include "common/weights/checkpoint.h"
#include "common/weights/checkpoint_folder.h"
#include "common/weights/hugging_face.h"

namespace tlcoord {
namespace {

fs::path find_checkpoint(const fs::path& source) {
  if (path_exists(source / "manifest.json")) return source;
  for (const fs::path& folder : {source, source / "checkpoints"}) {
    if (const auto names = list_checkpoints(folder); !names.empty())
      return folder / names.front().to_string();
  }
  throw InputError("{} is not a checkpoint; give a job's output folder, or a folder under its checkpoints/",
                   source.string());
}

}  // namespace

void write_model_folder(const fs::path& checkpoint, const fs::path& folder) {
  const CheckpointReader reader(checkpoint);
  write_model_files(folder, reader.model_files());
  write_pretrained_weights(folder / "model.safetensors", reader.architecture(),
                           [&](const LogicalTensor& tensor, const Box& box, float* out) {
                             reader.read(tensor, Role::kWeight, box, out);
                           });
  sync_folder(folder);
}

fs::path export_checkpoint(const fs::path& source, const fs::path& destination) {
  fs::path checkpoint = find_checkpoint(source);
  fs::path target = fs::weakly_canonical(fs::absolute(destination));
  if (!target.has_filename()) target = target.parent_path();
  if (path_exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw InputError("{} already exists and is not an empty folder; export to a new one",
                     destination.string());
  }
  const fs::path draft = fmt::format("{}.{}.partial", target.string(), random_hex(1));
  make_folders(draft);
  try {
    write_model_folder(checkpoint, draft);
    rename_durably(draft, target);
  } catch (const Error&) {
    fs::remove_all(draft);
    throw;
  }
  return checkpoint;
}

}  // namespace tlcoord
