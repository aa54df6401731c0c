#pragma once

#include <optional>

#include "coordinator/core/cluster.h"

namespace tlcoord {

// 0 for a model that is not listed.
double peak_flops_of_gpu(const std::string& name, v1::Precision precision);
double peak_flops_of_cpu_core(const v1::NodeInfo& node, v1::Precision precision);

// Model FLOPs utilisation at the job's present rate. Nothing without a model, or if a device's peak is
// unknown.
std::optional<double> model_flops_utilisation(const Cluster& cluster, const v1::JobRecord& record);

}  // namespace tlcoord
