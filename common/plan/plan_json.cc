#include "common/plan/plan_json.h"

#include "common/base/json.h"
#include "common/plan/attention.h"
#include "common/plan/parameter_layout.h"
#include "common/plan/settings.h"
#include "common/plan/zero.h"
#include "common/spec/names.h"
#include "proto/job/parallel.proto.h"

namespace tlcoord {
namespace {

OrderedJson json_of(const v1::Plan& plan, int rank) {
  const Coordinate at = Mesh::of(plan).coordinate_of(rank);
  const v1::Memory& memory = plan.stages(at[Axis::kPp]).memory();
  OrderedJson layers = OrderedJson::array();
  for (const ModelChunk& each : chunks_of(plan, at[Axis::kPp])) {
    for (int64_t layer = each.layers.begin; layer < each.layers.end; ++layer) layers.push_back(layer);
  }
  return {{"rank", rank},
          {"dp", at[Axis::kDp]},
          {"tp", at[Axis::kTp]},
          {"pp", at[Axis::kPp]},
          {"cp", at[Axis::kCp]},
          {"ep", at[Axis::kDp] % expert_ranks(plan)},
          {"layers", layers},
          {"memory",
           {{"parameters", memory.parameters()},
            {"gradients", memory.gradients()},
            {"optimizer", memory.optimizer()},
            {"activations", memory.activations()},
            {"total", memory.total()},
            {"host", memory.host()},
            {"disk", memory.disk()}}}};
}

OrderedJson json_of(const v1::Candidate& candidate) {
  const v1::Parallel& layout = candidate.parallel();
  return {{"dp", layout.dp()},
          {"tp", layout.tp()},
          {"pp", layout.pp()},
          {"cp", std::max(1, layout.cp())},
          {"ep", std::max(1, layout.ep())},
          {"zero", layout.zero()},
          {"zero_group", layout.zero_group() != 0 ? layout.zero_group() : layout.dp()},
          {"sequence_parallel", layout.sequence_parallel()},
          {"offload", name_of(candidate.offload())},
          {"schedule", name_of(layout.schedule())},
          {"virtual_stages", std::max(1, layout.virtual_stages())},
          {"micro_batch_size", candidate.micro_batch_size()},
          {"memory_strategy", name_of(candidate.strategy())},
          {"step_seconds", candidate.step_seconds()},
          {"memory", candidate.memory_bytes()},
          {"verdict", candidate.verdict()}};
}

OrderedJson if_known(bool is_known, const OrderedJson& value) { return is_known ? value : nullptr; }

OrderedJson attention_json(const v1::Plan& plan) {
  if (!plan.has_architecture()) return nullptr;
  return why_chunked(plan).empty() ? "fused" : "chunked";
}

}  // namespace

std::string to_json(const v1::Plan& plan) {
  const Mesh mesh = Mesh::of(plan);
  OrderedJson ranks = OrderedJson::array();
  for (int rank = 0; rank < mesh.size(); ++rank) ranks.push_back(json_of(plan, rank));
  OrderedJson candidates = OrderedJson::array();
  for (const v1::Candidate& candidate : plan.candidates()) candidates.push_back(json_of(candidate));
  OrderedJson groups;
  for (const Axis axis : kAxes) groups[name_of(axis)] = mesh.groups(axis);
  groups["ep"] = mesh.expert_groups();
  const v1::Forecast& forecast = plan.forecast();
  const OrderedJson json = {
      {"world_size", mesh.size()},
      {"dp", mesh.size(Axis::kDp)},
      {"tp", mesh.size(Axis::kTp)},
      {"pp", mesh.size(Axis::kPp)},
      {"cp", mesh.size(Axis::kCp)},
      {"ep", mesh.ep},
      {"zero", zero_stage(plan)},
      {"zero_group", plan.zero_group() != 0 ? plan.zero_group() : plan.dp()},
      {"sequence_parallel", plan.sequence_parallel()},
      {"offload", name_of(plan.offload())},
      {"device", is_on_gpus(plan) ? "cuda" : "cpu"},
      {"precision", precision_name(plan)},
      {"attention", attention_json(plan)},
      {"schedule", name_of(plan.schedule())},
      {"virtual_stages", virtual_stages(plan)},
      {"memory_strategy", name_of(plan.strategy())},
      {"sequence_length", plan.sequence_length()},
      {"micro_batch_size", plan.micro_batch_size()},
      {"micro_batches", plan.micro_batches()},
      {"bubble_fraction", plan.bubble_fraction()},
      {"step_seconds", plan.step_seconds()},
      {"tokens_per_second", if_known(plan.has_forecast(), forecast.tokens_per_second())},
      {"mfu", if_known(forecast.flops_utilisation() > 0, forecast.flops_utilisation())},
      {"checkpoint_size", if_known(plan.has_forecast(), forecast.checkpoint_bytes())},
      {"host_memory_per_node", if_known(plan.has_forecast(), {{"ranks", forecast.ranks_per_node()},
                                                              {"required", forecast.required_host_bytes()},
                                                              {"optional", forecast.optional_host_bytes()}})},
      {"candidates", candidates},
      {"parameter_count", plan.has_architecture() ? ModelSpec(plan.architecture()).parameter_count() : 0},
      {"trained_parameter_count",
       plan.has_architecture() ? ModelSpec(plan.architecture()).trained_parameter_count() : 0},
      {"active_parameter_count",
       plan.has_architecture() ? ModelSpec(plan.architecture()).active_parameter_count() : 0},
      {"groups", groups},
      {"ranks", ranks}};
  return json.dump(2) + "\n";
}

}  // namespace tlcoord
