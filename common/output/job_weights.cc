#include "common/output/job_weights.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/model/lora.h"
#include "common/output/hub_model.h"
#include "common/spec/job_model.h"
#include "common/spec/model_keys.h"
#include "common/spec/task.h"
#include "common/weights/checkpoint.h"
#include "common/weights/hugging_face.h"
#include "common/weights/lora_run.h"
#include "common/weights/lora_weights.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"

namespace tlcoord {
namespace {

void require_same_lora(const v1::Job& stated, const v1::Architecture& model, const v1::Lora& of_adapter) {
  const v1::Lora& wanted = stated.lora();
  const auto compare = [&](const char* key, const auto& value, const auto& actual) {
    if (value == actual) return;
    throw JobError(key, "{} is {}, but the adapter in {} has {}; remove {} to take the adapter's", key, value,
                   stated.model().adapter(), actual, key);
  };
  const auto targets_of = [&](const v1::Lora& lora) {
    return join(adapted_module_names(with_adapters(model, lora, DType::kFloat32)), ",");
  };
  if (wanted.rank() != 0) compare("lora.rank", wanted.rank(), of_adapter.rank());
  if (wanted.alpha() != 0) compare("lora.alpha", wanted.alpha(), of_adapter.alpha());
  if (wanted.has_rslora()) compare("lora.rslora", wanted.rslora(), of_adapter.rslora());
  if (!wanted.targets().empty()) compare("lora.targets", targets_of(wanted), targets_of(of_adapter));
}

}  // namespace

WeightFolders find_weights(const v1::Job& stated, const fs::path& trained) {
  const v1::ModelSource& model = stated.model();
  if (!trained.empty()) {
    const bool is_adapter = is_checkpoint(trained) ? is_lora_run(read_manifest(trained).settings)
                                                   : path_exists(trained / kAdapterConfigName);
    return is_adapter ? WeightFolders{model.path(), trained} : WeightFolders{trained, {}};
  }
  if (!task_of(stated).trains && is_checkpoint(model.path())) {
    const RunSettings settings = read_manifest(model.path()).settings;
    if (is_lora_run(settings) && !model.adapter().empty())
      throw JobError("model.adapter",
                     "model.path is a LoRA checkpoint, which has its own adapter; remove model.adapter");
    if (is_lora_run(settings)) {
      const std::optional<v1::ModelSource> base = hub_model_of(settings);
      return {base ? HubCache(stated, {}).folder_of(*base) : fs::path(settings.at(kBaseFolderKey)),
              model.path()};
    }
  }
  return {model.path(), model.adapter()};
}

void settle_weights(const v1::Job& stated, const fs::path& trained, v1::Job& job, const Notify& notify) {
  const WeightFolders folders = find_weights(stated, trained);
  const v1::Architecture model = parse_model_config(job.model()).architecture;
  const bool trains = task_of(job).trains;
  if (!folders.adapter.empty()) {
    const SavedAdapter adapter = open_adapter(folders.adapter, model);
    const bool awaits_download = !stated.model().name().empty() && !has_pretrained_weights(folders.base);
    if (adapter.run && !awaits_download) open_base_of(*adapter.run, folders.base, model, 1);
    if (trains) require_same_lora(stated, model, adapter.lora);
    if (trains && adapter.dropout > 0)
      notify("the adapter's config asks for dropout (lora_dropout); training uses none");
    *job.mutable_lora() = adapter.lora;
  }
  if ((trains || job.has_lora()) && !folders.base.empty() && has_pretrained_weights(folders.base))
    job.mutable_model()->set_stored_dtype(torch_name_of(PretrainedWeights(folders.base, model).dtype()));
}

void record_adapters(const v1::Job& job, RunSettings& settings) {
  if (!job.has_lora()) return;
  const v1::ModelSource& source = job.model();
  const v1::Architecture model = model_config_of(job).architecture;
  const PeftBase base{source.name().empty() ? source.path() : source.name(), source.commit(),
                      is_multimodal(source)};
  record_lora(model, job.lora(), base, settings);
  settings[kBaseFolderKey] = model_identity(source);
  if (!source.adapter().empty())
    settings[kInitialAdapterKey] = to_hex(open_adapter(source.adapter(), model).fingerprint);
}

}  // namespace tlcoord
