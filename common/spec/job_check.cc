#include "common/spec/job_check.h"

#include <numeric>
#include <set>

#include "common/base/text.h"
#include "common/spec/job_sizes.h"
#include "common/spec/range_check.h"
#include "common/spec/trade_offs.h"
#include "proto/job/communication.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxDurationMs = int64_t{3650} * 86'400'000;
constexpr int64_t kMaxTracedSteps = 100;
constexpr size_t kMaxNameBytes = 200;
constexpr int kMostAwaitedJobs = 1000;
constexpr size_t kMaxJobBytes = 512 << 10;

// A later release's client may send enum values that this release lacks.
bool knows_every_choice(const google::protobuf::Message& message) {
  using google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  return std::ranges::all_of(fields, [&](const FieldDescriptor* field) {
    if (field->is_repeated()) return true;
    if (field->message_type() != nullptr) return knows_every_choice(reflection.GetMessage(message, field));
    return field->enum_type() == nullptr ||
           field->enum_type()->FindValueByNumber(reflection.GetEnumValue(message, field)) != nullptr;
  });
}

void check_layout(const v1::Job& job) {
  check_range("parallel.dp", data_parallel_size(job), 1, kMaxWorldSize);
  if (job.parallel().cp() > 1 && task_of(job).uses_kv_cache) {
    throw JobError("parallel.cp",
                   "generation has no context parallelism; set parallel.cp to 1, and shard the KV cache with "
                   "parallel.tp or parallel.pp");
  }
  // Clamped, so that the product cannot overflow.
  const int64_t ranks = data_parallel_size(job) * std::min<int64_t>(replica_size(job.parallel()), INT32_MAX);
  if (ranks > kMaxWorldSize)
    throw JobError("parallel", "{} is {}; the limit is {} ranks",
                   job.parallel().cp() > 1 ? "dp × tp × pp × cp" : "dp × tp × pp", ranks, kMaxWorldSize);
  const v1::Resources& resources = job.resources();
  check_range("resources.world_size", resources.world_size(), 0, kMaxWorldSize);
  check_range("resources.ranks_per_node", resources.ranks_per_node(), 0, kMaxWorldSize);
  check_range("resources.threads_per_rank", resources.threads_per_rank(), 0, 1024);
  check_range("resources.memory", resources.memory_bytes(), 0, int64_t{1} << 46, " bytes");
  check_range("resources.max_memory_per_device", resources.max_memory_per_device_bytes(), 0, int64_t{1} << 53,
              " bytes");
}

void check_device(const v1::Job& job) {
  const v1::Resources& resources = job.resources();
  std::set<int> seen;
  for (const int id : resources.gpu_ids()) {
    check_range("resources.gpu_ids", id, 0, 1023);
    if (!seen.insert(id).second)
      throw JobError("resources.gpu_ids", "resources.gpu_ids names GPU {} twice; a rank needs one to itself",
                     id);
  }
  const v1::DeviceKind device = device_for(job, false);
  if (device == v1::DEVICE_CUDA && job.communication().backend() == v1::BACKEND_GLOO)
    throw JobError("communication.backend",
                   "gloo works only on CPUs, and the job asks for GPUs; use nccl or auto");
  if (device == v1::DEVICE_CPU && job.communication().backend() == v1::BACKEND_NCCL)
    throw JobError("communication.backend",
                   "nccl works only on GPUs, and resources.device is cpu; use gloo or auto");
}

void check_elasticity(const v1::Job& job) {
  const int least = job.resources().min_world_size();
  if (least == 0) return;
  if (const Task& task = task_of(job); !task.may_be_elastic) {
    throw JobError("resources.world_size", "'task: {}' tries one size; give resources.world_size one number",
                   task.name);
  }
  check_range("resources.world_size.min", least, 1, job.resources().world_size());
  if (job.parallel().dp() != 0)
    throw JobError("parallel.dp", "an elastic job's dp follows its size; remove parallel.dp");
}

void check_fault_tolerance(const v1::FaultTolerance& tolerance) {
  check_range("fault_tolerance.max_restarts", tolerance.max_restarts(), 0, 1'000'000);
  check_range("fault_tolerance.forgive_after", tolerance.forgive_after_ms(), 1, kMaxDurationMs, " ms");
  check_range("fault_tolerance.keep_checkpoints", tolerance.keep_checkpoints(), 1, 1'000'000);
  check_range("fault_tolerance.grace_period", tolerance.grace_period_ms(), 0, kMaxDurationMs, " ms");
  check_range("fault_tolerance.snapshot_every", tolerance.snapshot_every_steps(), 0, kMaxSteps);
  for (const auto& phase : tolerance.progress_timeout_ms())
    check_range("fault_tolerance.progress_timeout", phase.second, 0, kMaxDurationMs, " ms");
  if (tolerance.has_checkpoint_every_steps()) {
    check_range("fault_tolerance.checkpoint_every", tolerance.checkpoint_every_steps(), 1, kMaxSteps);
  } else {
    check_range("fault_tolerance.checkpoint_every", tolerance.checkpoint_every_ms(), 1, kMaxDurationMs,
                " ms");
  }
}

void check_monitoring(const v1::Monitoring& monitoring) {
  check_range("monitoring.interval", monitoring.interval_ms(), 100, kMaxDurationMs, " ms");
  const int64_t first = monitoring.first_traced_step();
  const int64_t last = monitoring.last_traced_step();
  check_range("monitoring.trace_steps", first, 0, kMaxSteps);
  if (last < first || last - first >= kMaxTracedSteps) {
    throw JobError("monitoring.trace_steps",
                   "monitoring.trace_steps is [{}, {}]; give the first step and then the last, of at most {}",
                   first, last, kMaxTracedSteps);
  }
}

}  // namespace

void start_over(v1::Job& job) {
  if (!task_of(job).has_model)
    throw InputError(
        "--fresh is for jobs that train, evaluate or generate; what a command keeps in its output is its "
        "own");
  job.set_is_fresh(true);
}

void check_job(const v1::Job& job) {
  if (job.ByteSizeLong() > kMaxJobBytes)
    throw JobError("", "the job is over 512 KiB; name many data files by a glob");
  const std::string& name = job.name();
  if (name.empty() || name.size() > kMaxNameBytes || one_line(name) != name) {
    throw JobError("name", "name must be one line of 1 to {} bytes, without control characters",
                   kMaxNameBytes);
  }
  if (!knows_every_choice(job))
    throw JobError("", "the job makes a choice that this release lacks; upgrade the coordinator");
  check_range("parallel.tp", job.parallel().tp(), 1, kMaxWorldSize);
  check_range("parallel.pp", job.parallel().pp(), 1, kMaxWorldSize);
  check_range("parallel.cp", job.parallel().cp(), 0, kMaxWorldSize);
  check_range("parallel.ep", job.parallel().ep(), 0, kMaxWorldSize);
  check_layout(job);
  check_device(job);
  check_elasticity(job);
  check_range("time_limit", job.time_limit_ms(), 0, kMaxDurationMs, " ms");
  check_path("output", job.output());
  const Task& task = task_of(job);
  if (job.is_fresh() && !task.has_model)
    throw JobError("", "--fresh applies to training, evaluating and generating; remove it");
  if (job.has_upload() && !task.runs_user_program) {
    throw JobError(
        "upload",
        "upload is for a job with a command. The engine reads its data and writes its checkpoints on "
        "storage that the nodes share; remove upload");
  }
  if (job.after_size() > kMostAwaitedJobs)
    throw JobError("after", "after names {} jobs, and the limit is {}", job.after_size(), kMostAwaitedJobs);
  task.check_keys(job);
  check_range("communication.bucket_size", job.communication().bucket_bytes(), 1024, int64_t{1} << 30,
              " bytes");
  check_range("communication.timeout", job.communication().timeout_ms(), 1, kMaxDurationMs, " ms");
  if (job.communication().backend() == v1::BACKEND_PLUG_IN)
    check_path("communication.backend", job.communication().plug_in());
  check_trade_offs(job);
  check_fault_tolerance(job.fault_tolerance());
  check_monitoring(job.monitoring());
  for (const auto& [variable, value] : job.env()) {
    if (variable.size() + value.size() > kMaxVariableBytes) {
      throw JobError("env." + variable, "env.{} is over Linux's limit of 128 KiB; put the value in a file",
                     variable.substr(0, 80));
    }
    if (variable.empty() || variable.find('=') != std::string::npos)
      throw JobError("env", "env: '{}' is not a variable's name", variable);
  }
}

std::vector<std::string> job_notices(const v1::Job& job) {
  const Task& task = task_of(job);
  std::vector<std::string> notices;
  if (job.resources().device() == v1::DEVICE_CPU && !job.resources().gpu_ids().empty())
    notices.emplace_back("resources.gpu_ids does not apply, since resources.device is cpu");
  if (job.env().count("CUDA_VISIBLE_DEVICES") > 0)
    notices.emplace_back(
        "env.CUDA_VISIBLE_DEVICES does not apply, since workers assign the GPUs; use resources.gpu_ids");
  if (!task.runs_user_program && !job.fault_tolerance().fatal_exit_codes().empty())
    notices.emplace_back("fault_tolerance.fatal_exit_codes applies only to a command");
  const bool knows_steps = !task.trains || training_steps(job) > 0;
  if (knows_steps && job.monitoring().first_traced_step() > training_steps(job)) {
    notices.emplace_back(task.trains ? "monitoring.trace_steps lies past train.steps, so there is no trace"
                                     : "monitoring.trace_steps applies only to training");
  }
  if (task.add_notices != nullptr) task.add_notices(job, notices);
  return notices;
}

v1::DeviceKind device_for(const v1::Job& job, bool gpus_at_hand) {
  if (job.resources().device() != v1::DEVICE_AUTO) return job.resources().device();
  const v1::Backend backend = job.communication().backend();
  if (backend == v1::BACKEND_NCCL || !job.resources().gpu_ids().empty() || !job.hardware().gpu().empty())
    return v1::DEVICE_CUDA;
  return gpus_at_hand && backend != v1::BACKEND_GLOO ? v1::DEVICE_CUDA : v1::DEVICE_CPU;
}

int64_t replica_size(const v1::Parallel& parallel) {
  return int64_t{parallel.tp()} * parallel.pp() * std::max(1, parallel.cp());
}

int expert_parallel_size(const v1::Job& job) {
  return task_of(job).runs_user_program ? 1 : std::max(1, job.parallel().ep());
}

int data_parallel_size(const v1::Job& job) {
  if (job.parallel().dp() != 0) return job.parallel().dp();
  if (job.resources().world_size() == 0) return expert_parallel_size(job);
  return std::max(1, static_cast<int>(job.resources().world_size() / replica_size(job.parallel())));
}

std::vector<int> possible_sizes(const v1::Job& job) {
  const int least = job.resources().min_world_size();
  const int zero_group = task_of(job).trains ? std::max(1, job.parallel().zero_group()) : 1;
  const int64_t step =
      std::lcm(replica_size(job.parallel()) * std::lcm(zero_group, expert_parallel_size(job)),
               std::max(1, job.resources().ranks_per_node()));
  std::vector<int> sizes = {world_size(job)};
  while (least > 0 && sizes.back() - step >= least) sizes.push_back(static_cast<int>(sizes.back() - step));
  return sizes;
}

int world_size(const v1::Job& job) {
  if (job.resources().world_size() != 0) return job.resources().world_size();
  return static_cast<int>(data_parallel_size(job) * replica_size(job.parallel()));
}

bool is_restartable(const v1::Job& job) {
  return !task_of(job).runs_user_program || job.fault_tolerance().max_restarts() > 0 ||
         job.resources().min_world_size() > 0 || job.has_state();
}

bool restarts_warm(const v1::Job& job) {
  if (job.fault_tolerance().restarts_cold()) return false;
  if (task_of(job).runs_user_program) return is_restartable(job);
  // A plug-in has no call that aborts a transfer.
  return job.fault_tolerance().max_restarts() > 0 && job.communication().backend() != v1::BACKEND_PLUG_IN;
}

bool has_checkpoints(const v1::Job& job) { return task_of(job).trains || job.has_state(); }

bool allows_node(const v1::Job& job, const std::string& node) {
  const auto& allowed = job.resources().nodes();
  return allowed.empty() || std::ranges::count(allowed, node) > 0;
}

int default_sequence_length(int positions) { return std::min(positions, 1024); }

bool wants_snapshots(const v1::Job& job) {
  return task_of(job).takes_snapshots && !job.fault_tolerance().never_snapshots();
}

}  // namespace tlcoord
