#include "common/plan/rates.h"

#include "common/plan/settings.h"
#include "common/spec/gpu_models.h"
#include "proto/job.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/resources.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

constexpr int kGpusInANode = 8;
constexpr double kDiskBytesPerSecond = 1.5e9;

Rates usual_rates(const v1::Job& job, const v1::Plan& plan) {
  if (!is_on_gpus(plan)) {
    const double threads = std::max(1, job.resources().threads_per_rank());
    const Link gloo{.bytes_per_second = 1.2e9, .latency_seconds = 5e-5};
    const Link shared_memory{.bytes_per_second = 4e9, .latency_seconds = 1e-5};
    const Link within_node = job.communication().backend() == v1::BACKEND_AUTO ? shared_memory : gloo;
    return {.flops = 6.8e10 * threads,
            .memory = 1.4e10,
            .cache = 1.5e10 * threads,
            .host = 1e10,
            .disk = kDiskBytesPerSecond,
            .block_seconds = 1.5e-5,
            .link = within_node,
            .network = gloo,
            .ranks_per_node = INT32_MAX};
  }
  const GpuModel& gpu = assumed_gpu_model(job.hardware().gpu());
  const double teraflops = working_dtype(plan) == DType::kBFloat16 ? gpu.bf16_teraflops : gpu.fp32_teraflops;
  const double memory = kShareOfPeak * 1e9 * gpu.memory_gb_per_second;
  return {.flops = kShareOfPeak * 1e12 * teraflops,
          .memory = memory,
          .cache = memory,
          .host = 2e10,
          .disk = kDiskBytesPerSecond,
          .block_seconds = 2e-5,
          .link = {.bytes_per_second = kShareOfPeak * 1e9 * gpu.link_gb_per_second, .latency_seconds = 5e-6},
          .network = {.bytes_per_second = kShareOfPeak * 5e10, .latency_seconds = 1.5e-5},
          .ranks_per_node = kGpusInANode};
}

}  // namespace

Rates rates_for(const v1::Job& job, const v1::Plan& plan) {
  Rates rates = usual_rates(job, plan);
  const v1::Hardware& stated = job.hardware();
  const auto take = [](double peak, double& rate) {
    if (peak > 0) rate = kShareOfPeak * peak;
  };
  take(1e12 * stated.teraflops(), rates.flops);
  take(stated.memory_bytes_per_second(), rates.memory);
  take(stated.memory_bytes_per_second(), rates.cache);
  take(stated.link_bytes_per_second(), rates.link.bytes_per_second);
  take(stated.network_bytes_per_second(), rates.network.bytes_per_second);
  for (const int count : {stated.ranks_per_node(), job.resources().ranks_per_node()}) {
    if (count > 0) rates.ranks_per_node = count;
  }
  return rates;
}

}  // namespace tlcoord
