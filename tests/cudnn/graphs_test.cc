// Gives the real cuDNN every graph that a job would compile, for GPUs that are only described. Validation,
// the choice of a kernel, NVRTC and the workspace query all run. The kernels do not.

#include "common/base/json.h"
#include "common/plan/activations.h"
#include "common/plan/attention.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/model.proto.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"
#include "tests/support/scratch.h"
#include "worker/engine/device/cuda/attention_graphs.h"

namespace {

int compute_capability = 0;  // of the GPU under test

}  // namespace

// In place of the CUDA runtime's, which need a GPU.
cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int /*device*/) {
  *prop = {.major = compute_capability / 10, .minor = compute_capability % 10};
  return cudaSuccess;
}

namespace tlcoord::test {
namespace {

struct DescribedGpu {
  const char* name;
  int compute_capability;
  int multiprocessors;
  int shared_memory_kib;  // that a block may opt in to
  int threads_per_multiprocessor;
};

constexpr DescribedGpu kA100{"A100", 80, 108, 163, 2048};
constexpr DescribedGpu kL40S{"L40S", 89, 142, 99, 1536};
constexpr DescribedGpu kH100{"H100", 90, 132, 227, 2048};
constexpr DescribedGpu kB200{"B200", 100, 148, 227, 2048};
constexpr DescribedGpu kRtx5090{"RTX 5090", 120, 170, 99, 1536};

std::string properties_of(const DescribedGpu& gpu) {
  Json properties = Json::parse(R"({
    "warpSize": 32, "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
    "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
    "reservedSharedMemoryPerBlock": 1024, "maxThreadsPerBlock": 1024, "l2CacheSize": 52428800,
    "smClockRateKHz": 1980000, "memClockRateKHz": 2619000, "totalGlobalMem": 85899345920, "driverVer": 13000,
    "supportCoopLaunch": 1, "pciDeviceId": 0, "isTccDriver": 0, "cudaDeviceId": 0})");
  properties.update({{"deviceName", gpu.name},
                     {"deviceVer", 10 * gpu.compute_capability},
                     {"multiProcessorCount", gpu.multiprocessors},
                     {"maxSharedMemoryPerBlockOptin", 1024 * gpu.shared_memory_kib},
                     {"maxThreadsPerSM", gpu.threads_per_multiprocessor},
                     {"maxCtasPerSM", gpu.threads_per_multiprocessor / 64}});
  return properties.dump();
}

struct Model {
  const char* type;
  int hidden_size;
  int heads;
  int kv_heads;
};

constexpr Model kLlama1B{"llama", 2048, 32, 8};
constexpr Model kLlama8B{"llama", 4096, 32, 8};
constexpr Model kLlama70B{"llama", 8192, 64, 8};
constexpr Model kQwen7B{"qwen2", 3584, 28, 4};
constexpr Model kMistral7B{"mistral", 4096, 32, 8};  // with its default window of 4,096

// Only attention has the model's size, so that the plan needs no more ranks than tp.
v1::Job job_with(const DescribedGpu& gpu, const Model& model, int length,
                 std::vector<std::string> overrides = {}) {
  overrides.insert(
      overrides.begin(),
      {"resources.device=cuda", "train.global_batch_size=1", fmt::format("data.sequence_length={}", length),
       fmt::format(
           "model.config={{model_type: {}, hidden_size: {}, num_attention_heads: {}, num_key_value_heads: "
           "{}, num_hidden_layers: 1, intermediate_size: 64, vocab_size: 256, max_position_embeddings: "
           "131072}}",
           model.type, model.hidden_size, model.heads, model.kv_heads)});
  v1::Job job = small_job(overrides);
  job.mutable_hardware()->set_compute_capability(gpu.compute_capability);
  return job;
}

// As a rank does before step 1. Returns the graphs' largest workspace.
int64_t compile_for(const DescribedGpu& gpu, const v1::Job& job) {
  const v1::Plan plan = plan_job(job);
  CAPTURE(gpu.name, job.model().config_json(), plan.sequence_length());
  REQUIRE(Json::parse(to_json(plan))["attention"] == "fused");
  const int64_t scratch_bytes =
      lay_out_activations(plan, ModelSpec(plan.architecture()), 0, {.slots = 1}).kernel_workspace.cols;
  CHECK(scratch_bytes < int64_t{5} << 28);  // 1.25 GiB, at any length

  compute_capability = gpu.compute_capability;
  const std::unique_ptr<cuda::Cudnn> cudnn = cuda::open_cudnn_for(properties_of(gpu));
  std::vector<cuda::AttentionPass> passes;
  for (const AttentionProblem& problem : attention_problems(plan))
    std::ranges::copy(cuda::passes_of(problem, scratch_bytes), std::back_inserter(passes));
  int64_t largest = 0;
  for (const auto& [shape, graph] : cuda::compile_graphs(*cudnn, passes))
    largest = std::max(largest, graph->workspace_bytes());
  CHECK(largest + passes.back().tiling.sums_bytes <= scratch_bytes);
  return largest;
}

}  // namespace

TEST_CASE("cuDNN compiles real models' attention within the planned workspace") {
  const DescribedGpu gpu = GENERATE(kA100, kL40S, kH100, kB200);
  compile_for(gpu, job_with(gpu, kLlama1B, 2048));
  compile_for(gpu, job_with(gpu, kLlama8B, 32768));
  compile_for(gpu, job_with(gpu, kLlama70B, 131072, {"parallel.tp=8"}));
  compile_for(gpu, job_with(gpu, kQwen7B, 4096));
  compile_for(gpu, job_with(gpu, kMistral7B, 16384));
}

TEST_CASE("cuDNN compiles the attention of the 70B example") {
  compile_for(kH100, load_job_file(source_path("examples/plan-70b.yaml"), {}).job);
}

TEST_CASE("cuDNN compiles odd lengths, several sequences a call, and Hopper's large heads") {
  compile_for(kRtx5090, job_with(kRtx5090, kLlama1B, 301, {"train.global_batch_size=8"}));
  compile_for(kH100, job_with(kH100, {"llama", 2048, 8, 4}, 1001));
}

// TL_CUDNN_LENGTH tries more of the padded lengths.
TEST_CASE("cuDNN compiles the shapes of packed sequences") {
  const DescribedGpu gpu = GENERATE(kA100, kH100, kB200);
  const auto longest = static_cast<int>(setting("TL_CUDNN_LENGTH", 128));
  compile_for(gpu,
              job_with(gpu, kLlama1B, longest, {"train.global_batch_size=8", "data.document_mask=true"}));
}

TEST_CASE("train.deterministic: false selects cuDNN's kernel that stores no scores") {
  const int64_t deterministic = compile_for(kH100, job_with(kH100, kQwen7B, 4096));
  CHECK(compile_for(kH100, job_with(kH100, kQwen7B, 4096, {"train.deterministic=false"})) <
        deterministic / 2);
  compile_for(kA100, job_with(kA100, kLlama8B, 131072, {"train.deterministic=false"}));
}

}  // namespace tlcoord::test
