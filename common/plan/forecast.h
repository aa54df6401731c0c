#pragma once

#include "proto/forward.h"
#include "proto/plan.proto.h"

namespace tlcoord {

// Of the model's forward and backward passes, as appendix B of the PaLM paper counts them.
double flops_per_token(const v1::Plan& plan);

// For a whole training plan.
v1::Forecast forecast_run(const v1::Job& job, const v1::Plan& plan);

}  // namespace tlcoord
