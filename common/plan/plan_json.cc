#include "common/plan/plan_json.h"

#include "common/base/json.h"
#include "common/plan/pieces.h"
#include "common/plan/precision.h"
#include "common/plan/schedule.h"

namespace tlcoord {
namespace {

OrderedJson json_of(const v1::Plan& plan, int rank) {
  const Coordinate at = Mesh::of(plan).coordinate_of(rank);
  const v1::Stage& stage = plan.stages(at.pp);
  const v1::Memory& memory = stage.memory();
  OrderedJson layers = OrderedJson::array();
  for (int layer = stage.first_layer(); layer < stage.end_layer(); ++layer) layers.push_back(layer);
  return {{"rank", rank},
          {"dp", at.dp},
          {"tp", at.tp},
          {"pp", at.pp},
          {"layers", layers},
          {"memory",
           {{"parameters", memory.parameters()},
            {"gradients", memory.gradients()},
            {"optimizer", memory.optimizer()},
            {"activations", memory.activations()},
            {"total", memory.total()},
            {"host", memory.host()}}}};
}

}  // namespace

std::string to_json(const v1::Plan& plan) {
  const Mesh mesh = Mesh::of(plan);
  OrderedJson ranks = OrderedJson::array();
  for (int rank = 0; rank < mesh.size(); ++rank) ranks.push_back(json_of(plan, rank));
  const OrderedJson json = {{"world_size", mesh.size()},
                            {"dp", mesh.dp},
                            {"tp", mesh.tp},
                            {"pp", mesh.pp},
                            {"device", is_on_gpus(plan) ? "cuda" : "cpu"},
                            {"precision", precision_name(plan)},
                            {"schedule", schedule_name(plan.schedule())},
                            {"sequence_length", plan.sequence_length()},
                            {"micro_batch_size", plan.micro_batch_size()},
                            {"micro_batches", plan.micro_batches()},
                            {"bubble_fraction", plan.bubble_fraction()},
                            {"parameter_count", parameter_count(plan.architecture())},
                            {"groups",
                             {{"dp", mesh.groups(Axis::kData)},
                              {"tp", mesh.groups(Axis::kTensor)},
                              {"pp", mesh.groups(Axis::kPipeline)}}},
                            {"ranks", ranks}};
  return json.dump(2) + "\n";
}

}  // namespace tlcoord
