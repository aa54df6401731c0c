#include "worker/engine/model/parameters.h"

#include <algorithm>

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

}  // namespace

WeightRef find_weight(const ParameterLayout& layout, std::string_view name) {
  if (const std::optional<WeightRef> frozen = find_frozen(layout.frozen, name)) return *frozen;
  const ParameterShard& first = layout.shard(name);
  Range span{first.offset, first.offset + first.reserved};
  for (const ParameterShard* at = &first; at != &layout.shards.back() && (at + 1)->spec.is_fused; ++at)
    span.end += (at + 1)->reserved;
  return {span, first.spec.is_matrix ? first.box.cols.size() : span.size(), first.box.rows};
}

Parameters::Parameters(Device& device, ParameterLayout layout, DType dtype, bool has_gradients)
    : layout_(std::move(layout)),
      weight_memory_(device.allocate(layout_.elements * size_of(dtype))),
      gradient_memory_(device.allocate(has_gradients ? layout_.elements * kFloatBytes : 0)),
      frozen_memory_(device.allocate(layout_.frozen_bytes)),
      weights_{weight_memory_.get(), dtype, 1, layout_.elements},
      gradients_{gradient_memory_.get(), DType::kFloat32, 1, layout_.elements} {}

Weight Parameters::bind(const WeightRef& weight) const {
  if (const std::optional<DType> dtype = weight.frozen_as) {
    const int64_t rows = weight.span.size() / size_of(*dtype) / weight.cols;
    return {.value = {frozen_memory_.get() + weight.span.begin, *dtype, rows, weight.cols}};
  }
  const auto in = [&](const Tensor& arena) {
    return arena.flat(weight.span).reshaped(weight.span.size() / weight.cols, weight.cols);
  };
  return {in(weights_), gradients_ ? in(gradients_) : Tensor()};
}

}  // namespace tlcoord
