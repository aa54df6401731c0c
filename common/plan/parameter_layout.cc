#include "common/plan/parameter_layout.h"

#include <utility>

#include "common/base/error.h"
#include "common/plan/settings.h"
#include "proto/model.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kAlignmentElements = 64;  // 256 bytes

Range experts_at(const v1::Plan& plan, Coordinate at) {
  return even_share(plan.architecture().experts().count(), expert_ranks(plan),
                    at[Axis::kDp] % expert_ranks(plan));
}

// The rank's parameters, with only `spec` and `block` filled in, and with any tied copy.
std::vector<ParameterShard> parameters_at(const v1::Plan& plan, Coordinate at) {
  const ModelSpec model(plan.architecture());
  const Range own_experts = experts_at(plan, at);
  std::vector<ParameterShard> used;
  for (const ModelChunk& each : chunks_of(plan, at[Axis::kPp])) {
    const Range blocks = each.blocks(model);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      bool lacks_first = false;  // of a run of fused parameters, which the next one that is kept then begins
      for (ParameterSpec& spec : model.parameters_of(block)) {
        if (spec.expert && !own_experts.contains(*spec.expert)) {
          lacks_first |= !spec.is_fused;
          continue;
        }
        if (std::exchange(lacks_first, false)) spec.is_fused = false;
        if (plan.sequence_parallel() && spec.acts_on_hidden_states)
          spec.gradient_summed_over[Axis::kTp] = true;
        used.push_back({.spec = std::move(spec), .block = block});
      }
    }
  }
  return used;
}

WeightKind kind_of(const v1::Plan& plan, const ParameterSpec& spec) {
  return spec.expert && expert_ranks(plan) > 1 ? WeightKind::kExpert : WeightKind::kDense;
}

int64_t total_size(const std::vector<Segment>& runs) {
  int64_t size = 0;
  for (const Segment& run : runs) size += run.span.size();
  return size;
}

// Gives each block the segments that begin with one of its parameters.
void find_runs_of_blocks(const std::vector<ParameterShard>& used, ParameterLayout& layout) {
  std::map<int64_t, Segment> trained;
  std::map<int64_t, Segment> frozen;
  for (const Segment& segment : layout.segments) trained[segment.span.begin] = segment;
  for (const Segment& segment : layout.frozen_segments) frozen[segment.span.begin] = segment;
  std::map<std::string_view, Segment> begun_by;
  for (const ParameterShard& shard : layout.shards) {
    if (trained.contains(shard.offset)) begun_by[shard.spec.name] = trained[shard.offset];
  }
  for (const FrozenShard& shard : layout.frozen) {
    if (frozen.contains(shard.offset_bytes)) begun_by[shard.spec.name] = frozen[shard.offset_bytes];
  }
  for (const ParameterShard& shard : used) {
    BlockRuns& runs = layout.by_block[shard.block];
    const auto segment = begun_by.find(shard.spec.name);
    if (segment != begun_by.end())
      (shard.spec.is_frozen ? runs.frozen : runs.trained).push_back(segment->second);
  }
}

class LayoutBuilder {
 public:
  LayoutBuilder(const v1::Plan& plan, Coordinate at, int64_t granule)
      : plan_(plan), mesh_(Mesh::of(plan)), at_(at), layout_{.granule = granule} {}

  void add(ParameterShard shard) {
    const ParameterSpec& spec = shard.spec;
    shard.box = own_box(spec);
    shard.reserved = reserved_for(spec);
    shard.offset = spec.is_fused ? layout_.elements : round_up(layout_.elements, kAlignmentElements);
    layout_.elements = shard.offset + shard.reserved;

    kind_ = kind_of(plan_, spec);
    // Replicas take turns to own a shard, so that each writes its part of a checkpoint.
    std::vector<int64_t>& owned_elements = owned_elements_[kind_];
    owned_elements.resize(data_ranks(plan_, kind_));
    const auto least_loaded = std::ranges::min_element(owned_elements);
    if (!spec.is_tied_copy) *least_loaded += shard.reserved;
    const int64_t tp_copies =
        mesh_.size(Axis::kTp) / (spec.is_sharded_over(Axis::kTp) ? shards_of(spec, Axis::kTp) : 1);
    shard.is_original = !spec.is_tied_copy && at_[Axis::kTp] % tp_copies == 0;
    const DataPlace place = data_place(plan_, at_, kind_);
    const bool is_its_turn = least_loaded - owned_elements.begin() == place.index;
    shard.owned = shard.is_original && (shards_optimizer(plan_) ? place.copy == 0 : is_its_turn);
    layout_.shards.push_back(std::move(shard));
  }

  void add_frozen(const ParameterSpec& spec, DType dtype) {
    const int64_t offset =
        round_up(layout_.frozen_bytes, spec.is_fused ? 1 : kAlignmentElements * kFloatBytes);
    layout_.frozen.push_back({spec, own_box(spec), dtype, offset, reserved_for(spec)});
    layout_.frozen_bytes = offset + reserved_for(spec) * size_of(dtype);
    kind_ = kind_of(plan_, spec);
  }

  void end_segment(bool is_compressed) {
    const int64_t begin = layout_.segments.empty() ? 0 : layout_.segments.back().span.end;
    layout_.elements = round_up(layout_.elements, layout_.granule);
    if (layout_.elements > begin)
      layout_.segments.push_back({{begin, layout_.elements}, is_compressed, kind_});
  }

  void end_frozen_segment() {
    const int64_t begin = layout_.frozen_segments.empty() ? 0 : layout_.frozen_segments.back().span.end;
    layout_.frozen_bytes = round_up(layout_.frozen_bytes, layout_.granule * kFloatBytes);
    if (layout_.frozen_bytes > begin)
      layout_.frozen_segments.push_back({.span = {begin, layout_.frozen_bytes}, .kind = kind_});
  }

  ParameterLayout finish() { return std::move(layout_); }

 private:
  int64_t shards_of(const ParameterSpec& spec, Axis axis) const {
    return distinct_shards(mesh_.size(axis), spec.most_shards);
  }

  Range own_part(const ParameterSpec& spec, int64_t size, std::optional<Axis> sharded_over) const {
    if (!sharded_over) return {0, size};
    const int64_t shards = shards_of(spec, *sharded_over);
    return chunk(size, ceil_div(size, shards), at_[*sharded_over] * shards / mesh_.size(*sharded_over));
  }

  Box own_box(const ParameterSpec& spec) const {
    return {own_part(spec, spec.rows, spec.rows_sharded_over),
            own_part(spec, spec.cols, spec.cols_sharded_over)};
  }

  // Only a vocabulary splits unevenly. Its last shard is short, and reserves as much as the others.
  int64_t reserved_for(const ParameterSpec& spec) const {
    if (!spec.is_vocabulary) return own_box(spec).elements();
    return padded_vocabulary_shard(spec.rows, mesh_.size(Axis::kTp)) * spec.cols;
  }

  const v1::Plan& plan_;
  Mesh mesh_;
  Coordinate at_;
  WeightKind kind_ = WeightKind::kDense;                       // of the parameter that was added last
  std::map<WeightKind, std::vector<int64_t>> owned_elements_;  // by data rank
  ParameterLayout layout_;
};

}  // namespace

int64_t size_of_zero_shard(const v1::Plan& plan, const std::vector<Segment>& segments) {
  int64_t size = 0;
  for (const Segment& segment : segments) size += segment.span.size() / zero_shards(plan, segment.kind);
  return size;
}

int64_t BlockRuns::trained_elements() const { return total_size(trained); }

int64_t BlockRuns::frozen_bytes() const { return total_size(frozen); }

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
  const std::vector<ParameterShard> used = parameters_at(plan, at);
  std::vector<ParameterShard> held = used;
  if (plan.pp() == 1)
    std::erase_if(held, [](const ParameterShard& shard) { return shard.spec.is_tied_copy; });
  const bool has_codec = compresses_gradients(plan);
  // Vectors are small and sensitive. A matrix that TP replicates is exact too, since lossy compression would
  // make its copies differ. An expert that only one rank has is not sent at all.
  const auto is_compressed = [&](const ParameterSpec& spec) {
    return has_codec && spec.is_matrix && (spec.is_sharded_over(Axis::kTp) || plan.tp() == 1) &&
           data_ranks(plan, kind_of(plan, spec)) > 1;
  };
  // Whether a segment ends between two parameters. A tied embedding stands alone: the two stages that hold it
  // must cut it into the same buckets, and ZeRO gathers it for two blocks.
  const auto are_apart = [&](const ParameterShard* before, const ParameterShard& shard) {
    if (before == nullptr) return false;
    if (kind_of(plan, before->spec) != kind_of(plan, shard.spec)) return true;
    const bool one_is_tied =
        before->spec.gradient_summed_over[Axis::kPp] || shard.spec.gradient_summed_over[Axis::kPp];
    return shards_gradients(plan) ? one_is_tied || before->block != shard.block
                                  : one_is_tied && plan.pp() > 1;
  };
  LayoutBuilder builder(plan, at, kAlignmentElements * (has_codec ? data_ranks(plan) : zero_shards(plan)));
  const ParameterShard* before = nullptr;
  for (const ParameterShard& shard : held) {
    if (!shard.spec.is_frozen) continue;
    if (shards_weights(plan) && are_apart(before, shard)) builder.end_frozen_segment();
    builder.add_frozen(shard.spec, shard.spec.is_matrix ? frozen_dtype(plan) : working_dtype(plan));
    before = &shard;
  }
  if (shards_weights(plan)) builder.end_frozen_segment();
  for (const bool compresses : {false, true}) {
    before = nullptr;
    for (const ParameterShard& shard : held) {
      if (shard.spec.is_frozen || is_compressed(shard.spec) != compresses) continue;
      if (are_apart(before, shard)) builder.end_segment(compresses);
      builder.add(shard);
      before = &shard;
    }
    builder.end_segment(compresses);
  }
  ParameterLayout layout = builder.finish();
  layout.first_expert = static_cast<int>(experts_at(plan, at).begin);
  if (shards_gradients(plan)) find_runs_of_blocks(used, layout);
  return layout;
}

}  // namespace tlcoord
