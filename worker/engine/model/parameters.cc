#include "worker/engine/model/parameters.h"

#include <algorithm>

#include "common/plan/ownership.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

std::optional<WeightRef> find_frozen(const std::vector<FrozenShard>& shards, std::string_view name) {
  const auto first =
      std::ranges::find_if(shards, [&](const FrozenShard& each) { return each.spec.name == name; });
  if (first == shards.end()) return std::nullopt;
  int64_t elements = first->reserved;
  for (auto at = first + 1; at != shards.end() && at->spec.is_fused; ++at) elements += at->reserved;
  return WeightRef{{first->offset_bytes, first->offset_bytes + elements * size_of(first->dtype)},
                   first->spec.is_matrix ? first->box.cols.size() : elements,
                   first->box.rows,
                   first->dtype};
}

// Where `span` lies if the runs are laid end to end.
Range packed(const std::vector<Segment>& runs, Range span, int64_t first) {
  auto run = runs.begin();
  for (; run != runs.end() && !run->span.contains(span.begin); ++run) first += run->span.size();
  TL_ASSERT(run != runs.end() && span.end <= run->span.end);
  return {first + span.begin - run->span.begin, first + span.end - run->span.begin};
}

StoredRuns zero_shard_of_frozen(const v1::Plan& plan, const ParameterLayout& layout, Coordinate at) {
  std::vector<Range> runs;
  for (const Segment& segment : layout.frozen_segments)
    runs.push_back(zero_shard_of(segment.span, plan, at, segment.kind));
  return StoredRuns(std::move(runs));
}

Tensor as_matrix(const Tensor& flat, DType dtype, int64_t cols) {
  return flat ? Tensor{flat.data, dtype, flat.bytes() / size_of(dtype) / cols, cols} : Tensor();
}

}  // namespace

WeightRef find_weight(const ParameterLayout& layout, std::string_view name) {
  if (const std::optional<WeightRef> frozen = find_frozen(layout.frozen, name)) return *frozen;
  const ParameterShard& first = layout.shard(name);
  Range span{first.offset, first.offset + first.reserved};
  for (const ParameterShard* at = &first; at != &layout.shards.back() && (at + 1)->spec.is_fused; ++at)
    span.end += (at + 1)->reserved;
  return {span, first.spec.is_matrix ? first.box.cols.size() : span.size(), first.box.rows};
}

Parameters::Parameters(Device& device, const v1::Plan& plan, Coordinate at)
    : layout_(lay_out_parameters(plan, at)),
      shard_buffers_(lay_out_shard_buffers(plan, layout_)),
      working_(working_dtype(plan)),
      shards_weights_(shards_weights(plan)),
      shards_gradients_(shards_gradients(plan)) {
  const StoredRuns whole({{0, layout_.elements}});

  stored_gradients_ = shards_gradients_ ? updated_runs(plan, layout_, at) : whole;
  stored_weights_ = shards_weights_ ? stored_gradients_ : whole;
  stored_frozen_ =
      shards_weights_ ? zero_shard_of_frozen(plan, layout_, at) : StoredRuns({{0, layout_.frozen_bytes}});

  weights_ = allocate(device, stored_dtype(plan), stored_weights_.size());
  gradients_ =
      allocate(device, DType::kFloat32, mode_of(plan) == Mode::kTraining ? stored_gradients_.size() : 0);
  frozen_ = allocate(device, DType::kByte, stored_frozen_.size());
  weight_buffer_ = allocate(device, DType::kByte, shard_buffers_.size.weight_bytes);
  gradient_buffer_ = allocate(device, DType::kFloat32, shard_buffers_.size.gradient_elements);
}

void Parameters::reassign(Device& device, const v1::Plan& plan, Coordinate at) {
  layout_ = lay_out_parameters(plan, at);
  shard_buffers_ = lay_out_shard_buffers(plan, layout_);
  TL_ASSERT(shard_buffers_.size.weight_bytes == weight_buffer_.elements() &&
            shard_buffers_.size.gradient_elements == gradient_buffer_.elements());
  for (const Tensor& gradients : {gradients_, gradient_buffer_}) {
    if (gradients) device.clear(gradients);
  }
}

Weight Parameters::bind(const WeightRef& weight, const BlockPlace& place) const {
  const Tensor value = value_of(weight, place);
  return {as_matrix(value, weight.frozen_as.value_or(working_), weight.cols),
          as_matrix(gradient_of(weight, place), DType::kFloat32, weight.cols)};
}

Tensor Parameters::gathered_weights(int64_t block, int64_t at, Range span) const {
  const BlockRuns& runs = layout_.by_block.at(block);
  const int64_t first = at + runs.frozen_bytes();
  const Tensor trained = weight_buffer_.flat({first, first + runs.trained_elements() * size_of(working_)});
  return Tensor{trained.data, working_, 1, runs.trained_elements()}.flat(packed(runs.trained, span, 0));
}

Tensor Parameters::gathered_frozen_bytes(int64_t block, int64_t at, Range span) const {
  return weight_buffer_.flat(packed(layout_.by_block.at(block).frozen, span, at));
}

Tensor Parameters::whole_gradients(int64_t block, int64_t at, Range span) const {
  return gradient_buffer_.flat(packed(layout_.by_block.at(block).trained, span, at));
}

Tensor Parameters::allocate(Device& device, DType dtype, int64_t elements) {
  return {memory_.emplace_back(device.allocate(elements * size_of(dtype))).get(), dtype, 1, elements};
}

Tensor Parameters::value_of(const WeightRef& weight, const BlockPlace& place) const {
  if (!shards_weights_) return weight.frozen_as ? frozen_.flat(weight.span) : weights_.flat(weight.span);
  if (!place.weights_at) return {};
  return weight.frozen_as ? gathered_frozen_bytes(place.block, *place.weights_at, weight.span)
                          : gathered_weights(place.block, *place.weights_at, weight.span);
}

Tensor Parameters::gradient_of(const WeightRef& weight, const BlockPlace& place) const {
  if (weight.frozen_as || !gradients_) return {};
  if (!shards_gradients_) return gradients_.flat(weight.span);
  return place.gradients_at ? whole_gradients(place.block, *place.gradients_at, weight.span) : Tensor();
}

}  // namespace tlcoord
