#pragma once

#include <string>

namespace tlcoord {

// From NVIDIA's data sheets. Rates are without sparsity, and a link's is for one direction.
struct GpuModel {
  const char* name;
  int compute_capability;  // 90 stands for 9.0
  double bf16_teraflops;   // summed in fp32
  double fp32_teraflops;   // without TF32, which the engine does not use
  int memory_gb;
  double memory_gb_per_second;
  double link_gb_per_second;
};

// By any name that has the model's in it, such as nvidia-smi's. Null for one that is not listed.
const GpuModel* find_gpu_model(const std::string& name);
// The model that the planner assumes for a job's hardware.gpu: that one, or without a name, an H100.
const GpuModel& assumed_gpu_model(const std::string& name);
std::string list_gpu_models();

}  // namespace tlcoord
