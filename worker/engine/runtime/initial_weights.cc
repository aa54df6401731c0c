#include "worker/engine/runtime/initial_weights.h"

#include "common/base/hash.h"
#include "common/plan/settings.h"
#include "common/spec/model_keys.h"
#include "proto/errand.proto.h"
#include "proto/job.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/train.proto.h"
#include "worker/engine/runtime/random_weights.h"

namespace tlcoord {

std::string agreed_fingerprint(const char* key, uint64_t fingerprint, const v1::RankStart& start,
                               Groups& groups) {
  if (groups.gather(fingerprint)[0] != fingerprint) {
    throw InputError("{} has other content on {} than on rank 0's node; every node needs the same files", key,
                     start.node());
  }
  return to_hex(fingerprint);
}

std::string load_initial_weights(ModelState& state, const v1::RankStart& start, Groups& groups) {
  const fs::path folder = model_folder(start);
  if (!folder.empty() && mode_of(start.plan()) != Mode::kTraining && path_exists(folder / "manifest.json")) {
    const CheckpointReader checkpoint(folder);
    state.load(Role::kWeight, [&](const ParameterSpec& tensor, const Box& box, float* out) {
      checkpoint.shards().read(tensor.name, Role::kWeight, box, out);
    });
    return agreed_fingerprint("model.path", checksum(to_text(checkpoint.manifest())), start, groups);
  }
  const auto pretrained =
      folder.empty() ? nullptr : std::make_unique<PretrainedWeights>(folder, start.plan().architecture());
  const int64_t seed = start.job().train().seed();
  std::string fingerprint =
      agreed_fingerprint("model.path", pretrained ? pretrained->fingerprint() : seed, start, groups);
  state.load(Role::kWeight,
             pretrained ? std::bind_front(&PretrainedWeights::read, pretrained.get()) : random_weights(seed));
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
  return model_in_use(start) + (step > 0 ? fmt::format(", trained for {} steps", step) : "");
}

}  // namespace tlcoord
