#include "worker/engine/model/workspace.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"

namespace tlcoord {

Workspace::Workspace(Device& device, const v1::Plan& plan, const ModelSpec& model, ActivationLayout layout)
    : layout_(std::move(layout)), memory_(device.allocate(layout_.bytes)) {
  device.lend_scratch(at(layout_.kernel_workspace));
  for (size_t index = 0; index < model.ropes().size(); ++index) {
    const Tensor cache = at(layout_.cos_sin_caches[index]);
    device.upload(model.ropes()[index].cos_sin_cache(cache.rows).data(), cache);
  }
  if (const int cp = context_ranks(plan); cp > 1) {
    const HeadCounts own = heads_on_tp_rank(plan);
    device.upload(deal_qkv(own, cp).sources.data(), at(layout_.head_tables.deal_qkv));
    device.upload(collect_qkv(own, cp).sources.data(), at(layout_.head_tables.collect_qkv));
    device.upload(deal_queries(own, cp).sources.data(), at(layout_.head_tables.deal_queries));
  }
  if (layout_.offloaded_bytes > 0)
    offloaded_ =
        std::make_unique<OffloadBuffer>(device, layout_.offloaded_bytes, /*is_on_disk=*/!is_on_gpus(plan));
}

Tensor Workspace::at(const Buffer& buffer, int slot) const {
  TL_ASSERT(slot < layout_.slots);
  if (buffer.rows == 0) return {};
  const int64_t start = buffer.is_in_slot ? layout_.shared_bytes + slot * layout_.slot_bytes : 0;
  return {memory_.get() + start + buffer.offset_bytes, buffer.dtype, buffer.rows, buffer.cols};
}

void Workspace::offload_input(Tensor input, int slot, int64_t index) const {
  offloaded_->put(input, offloaded_at(slot, index));
}

void Workspace::fetch_input(int slot, int64_t index, Tensor input) const {
  offloaded_->get(offloaded_at(slot, index), input);
}

void Workspace::await_offload() const {
  if (offloaded_) offloaded_->await();
}

int64_t Workspace::offloaded_at(int slot, int64_t index) const {
  TL_ASSERT(slot < layout_.slots && index < layout_.offloaded_inputs_per_slot);
  return (slot * layout_.offloaded_inputs_per_slot + index) * layout_.offloaded_input_bytes;
}

}  // namespace tlcoord
