#include "common/plan/stages.h"

#include <queue>

#include "common/spec/architecture.h"

namespace tlcoord {
namespace {

// Fetching a token's row, and adding to its gradient, is bound by memory: an element costs as much as this
// many multiply-adds.
constexpr double kLookupWork = 16;

double work_beside_layers(const v1::Plan& plan, int stage) {
  const v1::Architecture& model = plan.architecture();
  return ((stage == 0 ? kLookupWork : 0) + (stage == plan.pp() - 1 ? model.vocabulary() : 0)) * model.width();
}

// By stage.
std::vector<int> deal_layers(const v1::Plan& plan, int least, Split split) {
  std::vector<int> counts(plan.pp(), least);
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int stage = 0; stage < plan.pp(); ++stage)
    lightest.emplace(split == Split::kByWork ? work_beside_layers(plan, stage) : 0, stage);
  for (int left = plan.architecture().layers() - least * plan.pp(); left > 0; --left) {
    const auto [work, stage] = lightest.top();
    lightest.pop();
    lightest.emplace(work + layer_work(plan), stage);
    ++counts[stage];
  }
  return counts;
}

}  // namespace

std::vector<Chunk> chunks_of(const v1::Plan& plan, int stage) {
  const v1::Stage& own = plan.stages(stage);
  std::vector<Chunk> chunks = {{.layers = {own.first_layer(), own.end_layer()}, .embeds = stage == 0}};
  for (const v1::LayerRun& run : own.later_runs()) chunks.push_back({.layers = {run.first(), run.end()}});
  chunks.back().has_head = stage == plan.pp() - 1;
  return chunks;
}

int64_t layer_count(const v1::Plan& plan, int stage) {
  int64_t count = 0;
  for (const Chunk& each : chunks_of(plan, stage)) count += each.layers.size();
  return count;
}

double layer_work(const v1::Plan& plan) {
  const v1::Architecture& model = plan.architecture();
  return product_weights_in_layer(model) + static_cast<double>(query_width(model)) * plan.sequence_length();
}

double stage_work(const v1::Plan& plan, int stage) {
  return layer_count(plan, stage) * layer_work(plan) + work_beside_layers(plan, stage);
}

void split_layers(v1::Plan& plan, int chunks_per_stage, Split split) {
  const std::vector<int> counts = deal_layers(plan, chunks_per_stage, split);
  plan.clear_stages();
  int next = 0;
  for (int index = 0; index < chunks_per_stage; ++index) {
    for (int stage = 0; stage < plan.pp(); ++stage) {
      // A stage's spare layers go to its first chunks, since the last may have the head.
      const int first = next;
      next += static_cast<int>(even_share(counts[stage], chunks_per_stage, index).size());
      if (index == 0) {
        v1::Stage& added = *plan.add_stages();
        added.set_first_layer(first);
        added.set_end_layer(next);
      } else {
        v1::LayerRun& run = *plan.mutable_stages(stage)->add_later_runs();
        run.set_first(first);
        run.set_end(next);
      }
    }
  }
}

}  // namespace tlcoord
