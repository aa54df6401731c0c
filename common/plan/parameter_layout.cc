#include "common/plan/parameter_layout.h"

#include "common/base/error.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

constexpr int64_t kAlignmentElements = 64;  // 256 bytes

// The stage's parameters, with only `spec` and `block` filled in.
std::vector<ParameterShard> parameters_of_stage(const v1::Plan& plan, int stage) {
  const ModelSpec model(plan.architecture());
  std::vector<ParameterShard> held;
  for (const ModelChunk& each : chunks_of(plan, stage)) {
    const Range blocks = each.blocks(model);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      for (ParameterSpec& spec : model.parameters_of(block)) {
        const auto is_the_original = [&](const ParameterShard& other) {
          return other.spec.name == spec.name;
        };
        if (spec.is_tied_copy && std::ranges::any_of(held, is_the_original)) continue;
        held.push_back({.spec = std::move(spec), .block = block});
      }
    }
  }
  return held;
}

class LayoutBuilder {
 public:
  LayoutBuilder(const Mesh& mesh, Coordinate at, int64_t granule)
      : mesh_(mesh), at_(at), owned_elements_(mesh.size(Axis::kDp)), layout_{.granule = granule} {}

  void add(ParameterShard shard) {
    const ParameterSpec& spec = shard.spec;
    shard.box = own_box(spec);
    shard.reserved = reserved_for(spec);
    shard.offset = spec.is_fused ? layout_.elements : round_up(layout_.elements, kAlignmentElements);
    layout_.elements = shard.offset + shard.reserved;

    // Replicas take turns to own a shard, so that each writes its part of a checkpoint.
    const auto least_loaded = std::min_element(owned_elements_.begin(), owned_elements_.end());
    if (!spec.is_tied_copy) *least_loaded += shard.reserved;
    shard.is_original = !spec.is_tied_copy && (spec.is_sharded_over(Axis::kTp) || at_[Axis::kTp] == 0);
    shard.owned = shard.is_original && least_loaded - owned_elements_.begin() == at_[Axis::kDp];
    layout_.shards.push_back(std::move(shard));
  }

  void add_frozen(const ParameterSpec& spec, DType dtype) {
    const int64_t offset =
        round_up(layout_.frozen_bytes, spec.is_fused ? 1 : kAlignmentElements * kFloatBytes);
    layout_.frozen.push_back({spec, own_box(spec), dtype, offset, reserved_for(spec)});
    layout_.frozen_bytes = offset + reserved_for(spec) * size_of(dtype);
  }

  void end_segment(bool is_compressed) {
    const int64_t begin = layout_.segments.empty() ? 0 : layout_.segments.back().span.end;
    layout_.elements = round_up(layout_.elements, layout_.granule);
    if (layout_.elements > begin) layout_.segments.push_back({{begin, layout_.elements}, is_compressed});
  }

  ParameterLayout finish() { return std::move(layout_); }

 private:
  Range own_part(int64_t size, std::optional<Axis> sharded_over) const {
    if (!sharded_over) return {0, size};
    return chunk(size, ceil_div(size, mesh_.size(*sharded_over)), at_[*sharded_over]);
  }

  Box own_box(const ParameterSpec& spec) const {
    return {own_part(spec.rows, spec.rows_sharded_over), own_part(spec.cols, spec.cols_sharded_over)};
  }

  // Only a vocabulary splits unevenly. Its last shard is short, and reserves as much as the others.
  int64_t reserved_for(const ParameterSpec& spec) const {
    if (!spec.is_vocabulary) return own_box(spec).elements();
    return padded_vocabulary_shard(spec.rows, mesh_.size(Axis::kTp)) * spec.cols;
  }

  Mesh mesh_;
  Coordinate at_;
  std::vector<int64_t> owned_elements_;  // by replica
  ParameterLayout layout_;
};

}  // namespace

const ParameterShard& ParameterLayout::shard(std::string_view name) const {
  const auto found =
      std::ranges::find_if(shards, [&](const ParameterShard& held) { return held.spec.name == name; });
  TL_ASSERT(found != shards.end());
  return *found;
}

std::span<const ParameterShard> ParameterLayout::shards_in(Range span) const {
  const auto first = std::partition_point(shards.begin(), shards.end(), [&](const ParameterShard& each) {
    return each.span().end <= span.begin;
  });
  return {first, std::partition_point(first, shards.end(),
                                      [&](const ParameterShard& each) { return each.offset < span.end; })};
}

std::vector<std::pair<Range, bool>> ParameterLayout::runs_in(Range span,
                                                             bool (*has)(const ParameterShard&)) const {
  auto shard = std::partition_point(shards.begin(), shards.end(),
                                    [&](const ParameterShard& each) { return each.offset <= span.begin; });
  std::vector<std::pair<Range, bool>> runs = {{span, has(*(shard - 1))}};
  for (; shard != shards.end() && shard->offset < span.end; ++shard) {
    if (has(*shard) == runs.back().second) continue;
    runs.back().first.end = shard->offset;
    runs.emplace_back(Range{shard->offset, span.end}, has(*shard));
  }
  return runs;
}

ParameterLayout lay_out_parameters(const v1::Plan& plan, Coordinate at) {
  const std::vector<ParameterShard> held = parameters_of_stage(plan, at[Axis::kPp]);
  const bool has_codec = compresses_gradients(plan);
  // Vectors are small and sensitive. A matrix that TP replicates is exact too, since lossy compression would
  // make its copies differ.
  const auto is_compressed = [&](const ParameterSpec& spec) {
    return has_codec && spec.is_matrix && (spec.is_sharded_over(Axis::kTp) || plan.tp() == 1);
  };
  LayoutBuilder builder(Mesh::of(plan), at,
                        kAlignmentElements * (has_codec || shards_optimizer(plan) ? plan.dp() : 1));
  for (const ParameterShard& shard : held) {
    if (shard.spec.is_frozen)
      builder.add_frozen(shard.spec, shard.spec.is_matrix ? frozen_dtype(plan) : working_dtype(plan));
  }
  for (const bool compresses : {false, true}) {
    for (const ParameterShard& shard : held) {
      if (shard.spec.is_frozen || is_compressed(shard.spec) != compresses) continue;
      // Both stages that hold a tied embedding must cut it into the same buckets.
      const bool stands_alone = shard.spec.gradient_summed_over[Axis::kPp] && plan.pp() > 1;
      if (stands_alone) builder.end_segment(compresses);
      builder.add(shard);
      if (stands_alone) builder.end_segment(compresses);
    }
    builder.end_segment(compresses);
  }
  return builder.finish();
}

}  // namespace tlcoord
