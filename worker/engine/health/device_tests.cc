#include "worker/engine/health/device_tests.h"

#include <sched.h>
#include <fstream>
#include <set>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/plan/planner.h"
#include "common/plan/settings.h"
#include "common/spec/job_file.h"
#include "common/weights/random_weights.h"
#include "worker/engine/backend/backend.h"
#include "worker/engine/train/step_runner.h"

namespace tlcoord {
namespace {

constexpr int kTimings = 5;
constexpr double kMostShareOfWaiting = 0.1;
constexpr int64_t kCopyBytes = 8 << 20;
constexpr int64_t kWorkspaceBytes = 64 << 20;
constexpr int64_t kSmallestMatmul = 128;
constexpr int64_t kLargestMatmul = 8192;
constexpr double kLongEnoughSeconds = 1e-3;

// Small, since it looks for wrong bits in every kind of kernel, and the matmul has already put the device
// under load.
constexpr int kSequenceLength = 32;
constexpr int kVocabularySize = 320;
constexpr std::string_view kJob = R"(
model:
  config: {model_type: llama, vocab_size: 320, hidden_size: 64, intermediate_size: 128, num_hidden_layers: 1,
           num_attention_heads: 1, max_position_embeddings: 32, rms_norm_eps: 1e-5}
data: {train: none}
train: {steps: 1, global_batch_size: 1}
)";

// The only rank has nobody to meet.
class OwnStore final : public Store {
 public:
  KeyValues exchange(const KeyValues& puts, const std::vector<std::string>& /*wants*/,
                     std::optional<Milliseconds> /*timeout*/) override {
    values_.insert(puts.begin(), puts.end());
    return values_;
  }

 private:
  KeyValues values_;
};

class FixedSamples final : public SampleSource {
 public:
  int64_t count() const override { return 1; }
  uint64_t fingerprint() const override { return 0; }
  bool lengths_vary() const override { return false; }
  int64_t tokens(int64_t /*index*/) const override { return kSequenceLength; }
  TokenSample read(int64_t /*index*/) const override {
    TokenSample sample{.lengths = {kSequenceLength}};
    for (int position = 0; position < kSequenceLength; ++position) {
      sample.inputs.push_back(static_cast<int32_t>(scramble(position) % kVocabularySize));
      sample.targets.push_back(static_cast<int32_t>(scramble(position + 1) % kVocabularySize));
    }
    return sample;
  }
};

struct Matrix {
  Matrix(Device& device, DType dtype, int64_t rows, int64_t cols)
      : memory(device.allocate(rows * cols * size_of(dtype))), tensor{memory.get(), dtype, rows, cols} {}

  DeviceMemory memory;
  Tensor tensor;
};

// How long this thread has been ready to run while other programs had the cores.
double seconds_waited_for_core() {
  int64_t run_nanoseconds = 0;
  int64_t waited_nanoseconds = 0;
  std::ifstream("/proc/thread-self/schedstat") >> run_nanoseconds >> waited_nanoseconds;
  return 1e-9 * static_cast<double>(waited_nanoseconds);
}

// A busy machine is not a slow one. A CPU's work pauses while we wait for a core, so that time is taken off.
// A GPU's work goes on, so a run with much waiting does not count. Returns infinity if none counts.
double best_seconds(bool is_gpu, const std::function<void()>& work) {
  double best = INFINITY;
  for (int count = 0; count < kTimings; ++count) {
    const Time start = Clock::now();
    const double waited_before = seconds_waited_for_core();
    work();
    const double waited = seconds_waited_for_core() - waited_before;
    const double seconds = seconds_since(start);
    if (!is_gpu || waited < kMostShareOfWaiting * seconds) best = std::min(best, seconds - waited);
  }
  return best;
}

void test_copy(Device& device, v1::DeviceCheck& result) {
  const Matrix there(device, DType::kByte, 1, kCopyBytes);
  std::vector<uint64_t> sent(kCopyBytes / sizeof(uint64_t));
  for (size_t index = 0; index < sent.size(); ++index) sent[index] = scramble(index);
  std::vector<uint64_t> received(sent.size());
  const double seconds = best_seconds(result.has_gpu_id(), [&] {
    device.upload(sent.data(), there.tensor);
    device.download(there.tensor, received.data());
  });
  if (received != sent) throw Error("a copy to its memory and back has changed the data");
  result.set_copy_bytes_per_second(2 * kCopyBytes / seconds);
}

// A square matrix of whole numbers from -2 to 2, times itself. Every sum is exact in fp32, in whatever order
// it is taken.
class ExactMatmul {
 public:
  ExactMatmul(Device& device, DType working, int64_t size)
      : device_(device),
        size_(size),
        values_(size * size),
        factor_(device, working, size, size),
        product_(device, DType::kFloat32, size, size) {
    for (size_t index = 0; index < values_.size(); ++index)
      values_[index] = static_cast<float>(scramble(index) % 5) - 2;
    device.upload(values_.data(), product_.tensor);
    device.copy(product_.tensor, factor_.tensor);
  }

  void run() {
    device_.model_kernels().matmul(factor_.tensor, factor_.tensor, product_.tensor, false);
    float first = 0;
    device_.download(product_.tensor.flat({0, 1}), &first);
  }

  // Freivalds' test: A·(A·x) must equal (A·A)·x. No element of x is 0, so any one wrong value shows.
  void verify() const {
    std::vector<float> product(values_.size());
    device_.download(product_.tensor, product.data());
    std::vector<double> x(size_);
    for (int64_t index = 0; index < size_; ++index)
      x[index] = static_cast<double>(1 + scramble(~index) % 1024);
    const bool are_whole =
        std::ranges::all_of(product, [](float value) { return value == std::rint(value); });
    if (!are_whole || times(product, x) != times(values_, times(values_, x)))
      throw Error("a matmul with an exact answer has given a wrong one");
  }

 private:
  std::vector<double> times(const std::vector<float>& matrix, const std::vector<double>& x) const {
    std::vector<double> y(size_);
    for (int64_t row = 0; row < size_; ++row)
      y[row] = std::inner_product(x.begin(), x.end(), matrix.begin() + row * size_, 0.0);
    return y;
  }

  Device& device_;
  int64_t size_;
  std::vector<float> values_;
  Matrix factor_;
  Matrix product_;
};

// Doubles the size until the time of launching it no longer matters.
void test_matmul(Device& device, DType working, v1::DeviceCheck& result) {
  double seconds = 0;
  for (int64_t size = kSmallestMatmul; seconds < kLongEnoughSeconds && size <= kLargestMatmul; size *= 2) {
    ExactMatmul matmul(device, working, size);
    seconds = best_seconds(result.has_gpu_id(), [&] { matmul.run(); });
    matmul.verify();
    result.set_flops(2 * std::pow(size, 3) / seconds);
  }
}

// A fault of a CPU is usually in one core. Some cores have other instructions for bf16 than for fp32.
void test_each_core(Device& device, DType working) {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof allowed, &allowed);
  ExactMatmul matmul(device, working, kSmallestMatmul);
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    cpu_set_t one{};
    CPU_SET(core, &one);
    if (!CPU_ISSET(core, &allowed) || sched_setaffinity(0, sizeof one, &one) != 0) continue;
    matmul.run();
    matmul.verify();
  }
  sched_setaffinity(0, sizeof allowed, &allowed);
}

uint64_t checksum_of_step(const v1::Job& job, const v1::Plan& plan, const Backend& backend) {
  Device& device = *backend.device;
  Groups groups(plan, 0, "", device, backend.connect);
  ModelState state(device, plan, 0);
  StepRunner runner(job, plan, device, groups, state);
  state.load(Role::kWeight, random_weights(0));
  runner.pipeline().prepare_kernels();
  const StepResult step =
      runner.train(runner.read_batch(FixedSamples(), 1, BatchPartition::evenly(1, plan)), 1);

  // The first moments hold every bit of the gradients, of which one update leaves little in the weights.
  RunningChecksum sum;
  sum.add(fmt::format("{:a} {:a}", step.loss(), step.gradient_norm));
  for (const ParameterShard& shard : state.layout().shards) {
    const int64_t count = shard.span().size();
    const std::shared_ptr<std::byte> pinned = device.allocate_on_host(2 * count * kFloatBytes);
    auto* values = reinterpret_cast<float*>(pinned.get());
    state.read({{Role::kWeight, shard.span(), values}, {Role::kFirstMoment, shard.span(), values + count}});
    sum.add(bytes_of(values, 2 * count));
  }
  return sum.value();
}

// Of this program and the libraries that decide a step's bits. Their names and sizes tell their versions.
uint64_t checksum_of_software() {
  std::set<std::string> libraries;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const fs::path path = line.substr(std::min(line.find('/'), line.size()));
    const std::string name = path.filename();
    for (const char* start : {"libtlcoord", "libcu", "libnv", "libm.", "libm-", "libhwy"}) {
      if (std::error_code gone; name.starts_with(start))
        libraries.insert(fmt::format("{} {}", name, fs::file_size(path, gone)));
    }
  }
  return checksum(MappedFile("/proc/self/exe").bytes(),
                  checksum(join({libraries.begin(), libraries.end()}, "\n")));
}

}  // namespace

void test_device(v1::DeviceCheck& result) {
  const bool is_gpu = result.has_gpu_id();
  const TemporaryFolder scratch("tlcoord-check");
  File::create(scratch.path() / "job.yaml").write(kJob);
  const v1::Job job =
      load_job_file(scratch.path() / "job.yaml", {is_gpu ? "resources.device=cuda" : "resources.device=cpu"})
          .job;
  const v1::Plan plan = plan_job(job);

  OwnStore store;
  const BackendOptions options{
      .self = {0, "this node", "127.0.0.1"}, .store = store, .notify = [](const std::string& /*notice*/) {}};
  const Backend backend = is_gpu ? open_cuda_backend(options) : open_cpu_backend(options);
  Device& device = *backend.device;
  result.set_step_checksum(checksum_of_step(job, plan, backend));
  if (checksum_of_step(job, plan, backend) != result.step_checksum())
    throw Error("the same training step has given two results");

  const Matrix workspace(device, DType::kByte, 1, kWorkspaceBytes);
  device.lend_scratch(workspace.tensor);
  test_copy(device, result);
  test_matmul(device, working_dtype(plan), result);
  if (!is_gpu) {
    test_each_core(device, DType::kFloat32);
    test_each_core(device, DType::kBFloat16);
  }
  result.set_software(checksum_of_software());
}

}  // namespace tlcoord
