#include "worker/engine/optim/optimizer_state.h"

#include "proto/job/choices.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {

OptimizerState::OptimizerState(Device& device, const v1::Plan& plan, const ParameterLayout& layout,
                               Coordinate at)
    : device_(device),
      layout_(lay_out_optimizer(plan, layout)),
      stored_(updated_runs(plan, layout, at)),
      memory_(device.allocate(layout_.roles() * layout_.on_device() * kFloatBytes)) {
  if (plan.offload() != v1::OFFLOAD_NONE)
    offloaded_.emplace(device, layout_.roles() * layout_.elements * kFloatBytes,
                       plan.offload() == v1::OFFLOAD_DISK);
}

int64_t OptimizerState::offloaded_at(Role role, int64_t index) const {
  return ((static_cast<int>(role) - static_cast<int>(layout_.first_role)) * layout_.elements + index) *
         kFloatBytes;
}

Tensor OptimizerState::on_device(Role role, Range indices) const {
  if (!keeps(role)) return {};
  const int64_t row = static_cast<int>(role) - static_cast<int>(layout_.first_role);
  const int64_t first = indices.begin % layout_.on_device();
  return Tensor{memory_.get(), DType::kFloat32, layout_.roles(), layout_.on_device()}
      .row_range({row, row + 1})
      .flat({first, first + indices.size()});
}

void OptimizerState::write(Role role, Range span, const float* values, Uploader& uploader) {
  for (const Range part : stored_.parts_of(span)) {
    const float* first = values + (part.begin - span.begin);
    const int64_t index = stored_.place_of(part).begin;
    if (offloaded_) {
      offloaded_->write(offloaded_at(role, index), bytes_of(first, part.size()));
    } else {
      uploader.upload(first, on_device(role, {index, index + part.size()}));
    }
  }
}

void OptimizerState::read(Role role, Range span, float* out, std::vector<Download>& downloads) const {
  const int64_t index = stored_.place_of(span).begin;
  if (offloaded_) {
    offloaded_->read({offloaded_at(role, index), offloaded_at(role, index + span.size())}, out);
  } else {
    downloads.push_back({on_device(role, {index, index + span.size()}), out});
  }
}

void OptimizerState::visit(const std::function<void(Range, const Tensors&)>& change) {
  const int64_t turns = ceil_div(layout_.elements, layout_.in_a_turn);
  auto run = stored_.runs().begin();
  start_copies_around(-1, turns);
  for (int64_t turn = 0; turn < turns; ++turn) {
    start_copies_around(turn, turns);
    for (Range left = indices_of_turn(turn); !left.empty();) {
      const Range of_run = stored_.place_of(*run);
      const Range indices = intersect(left, of_run);
      Tensors state;
      for (size_t role = 0; role < state.size(); ++role) state[role] = on_device(kRoles[role], indices);
      const int64_t begin = run->begin + indices.begin - of_run.begin;
      change({begin, begin + indices.size()}, state);
      left.begin = indices.end;
      if (indices.end == of_run.end) ++run;
    }
  }
  start_copies_around(turns, turns);
  if (offloaded_) offloaded_->await();
}

// While a turn is updated, the next one is fetched and the one before is written back.
void OptimizerState::start_copies_around(int64_t turn, int64_t turns) {
  if (!offloaded_) return;
  offloaded_->await();
  for (const Role role : kRoles) {
    if (!keeps(role)) continue;
    if (turn + 1 < turns) {
      const Range next = indices_of_turn(turn + 1);
      offloaded_->get(offloaded_at(role, next.begin), on_device(role, next));
    }
    if (turn > 0) {
      const Range before = indices_of_turn(turn - 1);
      offloaded_->put(on_device(role, before), offloaded_at(role, before.begin));
    }
  }
}

}  // namespace tlcoord
