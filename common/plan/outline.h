#pragma once

#include <optional>

#include "common/base/error.h"
#include "common/model/model_config.h"
#include "common/model/model_spec.h"
#include "common/plan/mesh.h"
#include "proto/job/parallel.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// What every task's plan has.
v1::Plan begin_plan(const v1::Job& job, const Mesh& mesh);

// Whether ZeRO would have more than one shard.
bool has_ranks_to_shard_over(const v1::Job& job, const v1::Plan& plan);

// One job's model under any layout. A layout is a `Parallel` with its dp.
class Outliner {
 public:
  explicit Outliner(const v1::Job& job);

  const ModelSpec& model() const { return model_; }

  std::optional<JobError> shape_problem(const v1::Parallel& layout) const;
  // The job's own layout, for each mesh of `ranks` that the model can be cut into.
  std::vector<v1::Parallel> layouts_of(int ranks) const;
  // A plan that lacks only its sharding, micro-batches, strategy and memory.
  v1::Plan outline(const v1::Parallel& layout) const;

 private:
  Outliner(const v1::Job& job, const ModelConfig& config);
  int chunks_for(const v1::Parallel& layout) const;

  const v1::Job& job_;
  v1::Architecture architecture_;
  ModelSpec model_;
  int sequence_length_;
};

inline Mesh mesh_of(const v1::Parallel& layout) { return Mesh::of(layout, layout.dp()); }

}  // namespace tlcoord
