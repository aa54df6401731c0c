#include "worker/engine/runtime/stage_model.h"

#include "common/plan/schedule.h"
#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"

namespace tlcoord {

StageModel::StageModel(const v1::Plan& plan, InFlight in_flight, Device& device, Groups& groups,
                       const Parameters& parameters)
    : model_(plan.architecture()),
      device_(device),
      groups_(groups),
      parameters_(parameters),
      defers_weight_gradients_(splits_backward(plan.schedule()) && !model_.has_adapters()),
      overlaps_(plan.communication().overlap()),
      workspace_(device, plan, model_, lay_out_activations(plan, model_, groups.at[Axis::kPp], in_flight)) {
  for (const ChunkBuffers& buffers : layout().chunks)
    decoders_.emplace_back(model_, buffers, parameters.layout(), plan.tp());
}

Frame StageModel::frame(Mode mode, int slot, int64_t tokens) const {
  const auto ids = [&](const Buffer& buffer) { return workspace_.at(buffer, slot).first_rows(tokens); };
  return {.device = device_,
          .kernels = device_.model_kernels(),
          .tp = groups_[Axis::kTp],
          .cp = groups_[Axis::kCp],
          .ep = groups_.ep(),
          .parameters = parameters_,
          .workspace = workspace_,
          .slot = slot,
          .defers_weight_gradients = defers_weight_gradients_,
          .overlaps = overlaps_,
          .abort = groups_.abort,
          .batch = {.mode = mode,
                    .size = tokens,
                    .tokens = ids(layout().tokens),
                    .positions = ids(layout().positions),
                    .targets = ids(layout().targets),
                    .loss_and_count = workspace_.totals(kLossSum, 2)}};
}

}  // namespace tlcoord
