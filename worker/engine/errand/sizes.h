#pragma once

#include "common/base/arithmetic.h"
#include "common/model/model_spec.h"
#include "common/spec/job_model.h"

namespace tlcoord {

// The model, and a LoRA run's adapter.
inline int64_t export_bytes(const v1::Job& job) {
  const ModelSpec model(model_config_of(job).architecture);
  const int64_t adapter = model.has_adapters() ? model.trained_parameter_count() : 0;
  const int64_t merged = exports_model(job) ? model.parameter_count() - adapter : 0;
  return kFloatBytes * adapter + size_of(export_dtype(job)) * merged;
}

// The trained weights and Adam's two moments.
inline int64_t checkpoint_bytes(const v1::Job& job) {
  return 3 * kFloatBytes * ModelSpec(model_config_of(job).architecture).trained_parameter_count();
}

}  // namespace tlcoord
