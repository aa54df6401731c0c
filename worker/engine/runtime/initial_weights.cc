#include "worker/engine/runtime/initial_weights.h"

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/output/job_weights.h"
#include "common/plan/settings.h"
#include "common/spec/model_keys.h"
#include "common/weights/lora_weights.h"
#include "common/weights/random_weights.h"
#include "proto/errand.proto.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"

namespace tlcoord {
namespace {

WeightFolders weight_folders(const v1::RankStart& start) {
  return find_weights(start.job(), start.preparation().model_path());
}

}  // namespace

std::string agreed_fingerprint(const char* key, uint64_t fingerprint, const v1::RankStart& start,
                               Groups& groups) {
  if (groups.gather(fingerprint)[0] != fingerprint) {
    throw InputError("{} has other content on {} than on rank 0's node; every node needs the same files", key,
                     start.node());
  }
  return to_hex(fingerprint);
}

std::string load_initial_weights(ModelState& state, const v1::RankStart& start, Groups& groups) {
  if (has_frozen_weights(start.plan())) {
    const std::string base = load_frozen_weights(state, start, groups);
    return base + load_initial_adapter(state, start, groups);
  }
  const fs::path folder = model_folder(start);
  if (mode_of(start.plan()) != Mode::kTraining && is_checkpoint(folder)) {
    const CheckpointReader checkpoint(folder);
    state.load(Role::kWeight, std::bind_front(&CheckpointReader::read_weights, &checkpoint));
    return agreed_fingerprint("model.path", checksum(to_text(checkpoint.manifest())), start, groups);
  }
  const BaseWeights weights =
      open_base(folder, start.plan().architecture(), start.job().train().seed(), start.threads());
  std::string fingerprint = agreed_fingerprint("model.path", weights.fingerprint, start, groups);
  state.load(Role::kWeight, weights.read);
  return fingerprint;
}

std::string load_frozen_weights(ModelState& state, const v1::RankStart& start, Groups& groups) {
  const WeightFolders folders = weight_folders(start);
  const v1::Architecture& model = start.plan().architecture();
  const bool is_of_checkpoint = mode_of(start.plan()) != Mode::kTraining && is_checkpoint(folders.adapter);
  const BaseWeights base =
      is_of_checkpoint
          ? open_base_of(read_manifest(folders.adapter).identity, folders.base, model, start.threads())
          : open_base(folders.base, model, start.job().train().seed(), start.threads());
  std::string fingerprint = agreed_fingerprint("model.path", base.fingerprint, start, groups);
  state.load_frozen(base.read);
  return fingerprint;
}

std::string load_initial_adapter(ModelState& state, const v1::RankStart& start, Groups& groups) {
  const fs::path folder = weight_folders(start).adapter;
  if (folder.empty()) {
    state.load(Role::kWeight, random_weights(start.job().train().seed(), start.threads()));
    return "";
  }
  const SavedAdapter adapter = open_adapter(folder, start.plan().architecture());
  if (adapter.lora.SerializeAsString() != start.job().lora().SerializeAsString())
    throw InputError("the adapter in {} has changed since the job was submitted", folder.string());
  std::string fingerprint = agreed_fingerprint("model.adapter", adapter.fingerprint, start, groups);
  state.load(Role::kWeight, adapter.read);
  return fingerprint;
}

fs::path model_folder(const v1::RankStart& start) {
  const bool is_replaced =
      mode_of(start.plan()) != Mode::kTraining && !start.preparation().model_path().empty();
  return is_replaced ? start.preparation().model_path() : start.job().model().path();
}

std::string model_in_use(const v1::RankStart& start) {
  const std::string& trained = start.preparation().model_path();
  return trained.empty() ? model_identity(start.job().model()) : trained;
}

std::string describe_model(const v1::RankStart& start) {
  const int64_t step = start.preparation().trained_steps();
  if (model_folder(start).empty())
    return fmt::format("random weights of seed {}", start.job().train().seed());
  if (step == 0 && !start.job().model().adapter().empty())
    return fmt::format("{} with the adapter {}", model_in_use(start), start.job().model().adapter());
  return model_in_use(start) + (step > 0 ? ", trained for " + count_of(step, "step") : "");
}

}  // namespace tlcoord
