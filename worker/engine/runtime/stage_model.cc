#include "worker/engine/runtime/stage_model.h"

#include "common/plan/schedule.h"
#include "common/plan/settings.h"

namespace tlcoord {

StageModel::StageModel(const v1::Plan& plan, int stage, InFlight in_flight, Device& device, Communicator& tp,
                       const Parameters& parameters)
    : model_(plan.architecture()),
      device_(device),
      tp_(tp),
      parameters_(parameters),
      defers_weight_gradients_(splits_backward(plan.schedule()) && !model_.has_adapters()),
      workspace_(device, model_, lay_out_activations(plan, model_, stage, in_flight),
                 /*offloads_to_disk=*/!is_on_gpus(plan)) {
  for (const ChunkBuffers& buffers : layout().chunks)
    decoders_.emplace_back(model_, buffers, parameters.layout(), tp.size());
}

Frame StageModel::frame(Mode mode, int slot, int64_t tokens) const {
  const auto ids = [&](const Buffer& buffer) { return workspace_.at(buffer, slot).first_rows(tokens); };
  return {.device = device_,
          .kernels = device_.model_kernels(),
          .tp = tp_,
          .parameters = parameters_,
          .workspace = workspace_,
          .slot = slot,
          .defers_weight_gradients = defers_weight_gradients_,
          .batch = {.mode = mode,
                    .size = tokens,
                    .tokens = ids(layout().tokens),
                    .positions = ids(layout().positions),
                    .targets = ids(layout().targets),
                    .loss_and_count = workspace_.totals(kLossSum, 2)}};
}

}  // namespace tlcoord
