#include "coordinator/core/utilisation.h"

#include "common/plan/forecast.h"
#include "common/spec/gpu_models.h"
#include "proto/rank.proto.h"

namespace tlcoord {
namespace {

double peak_flops_of(const v1::Allocation& allocation, const v1::NodeInfo& node, v1::Precision precision) {
  if (allocation.gpu_ids().empty())
    return peak_flops_of_cpu_core(node, precision) *
           std::min(node.cpu_cores(), allocation.rank_count() * allocation.threads_per_rank());
  double sum = 0;
  for (const v1::Gpu& gpu : node.gpus()) {
    if (std::count(allocation.gpu_ids().begin(), allocation.gpu_ids().end(), gpu.id()) == 0) continue;
    const double peak = peak_flops_of_gpu(gpu.name(), precision);
    if (peak == 0) return 0;
    sum += peak;
  }
  return sum;
}

}  // namespace

double peak_flops_of_cpu_core(const v1::NodeInfo& node, v1::Precision precision) {
  return node.cpu_peak_flops() * (precision == v1::PRECISION_BF16 && node.cpu_doubles_in_bf16() ? 2 : 1);
}

double peak_flops_of_gpu(const std::string& name, v1::Precision precision) {
  const GpuModel* model = find_gpu_model(name);
  if (model == nullptr) return 0;
  return 1e12 * (precision == v1::PRECISION_BF16 ? model->bf16_teraflops : model->fp32_teraflops);
}

std::optional<double> model_flops_utilisation(const Cluster& cluster, const v1::JobRecord& record) {
  if (!task_of(record.job()).trains || !record.has_attempt() || !record.plan().has_architecture())
    return std::nullopt;
  double peak = 0;
  for (const v1::Allocation& allocation : record.attempt().allocations()) {
    if (!cluster.has_node(allocation.node())) return std::nullopt;
    const double part =
        peak_flops_of(allocation, cluster.node(allocation.node()).info(), record.plan().precision());
    if (part == 0) return std::nullopt;
    peak += part;
  }
  return record.progress().tokens_per_second() * flops_per_token(record.plan()) / peak;
}

}  // namespace tlcoord
