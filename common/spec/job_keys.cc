#include "common/spec/job_keys.h"

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/job_check.h"
#include "common/spec/job_schema.h"
#include "common/spec/names.h"
#include "common/spec/task.h"
#include "common/spec/trade_offs.h"
#include "proto/attempt.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/memory.proto.h"
#include "proto/job/monitoring.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

using namespace std::chrono_literals;
using Kind = YamlNode::Kind;

constexpr int64_t kLeastMemoryLimit = 16 << 20;

void read_resources(const Field& field, v1::Resources& resources) {
  const Section section = job_section(field);
  const Field world_size = section["world_size"];
  if (world_size && world_size.node()->kind == Kind::kMap) {
    const Section range(world_size, {"min", "max"});
    resources.set_min_world_size(range["min"].required("the fewest ranks").positive_or_zero_if_missing());
    resources.set_world_size(range["max"].required("the most ranks").positive_or_zero_if_missing());
  } else {
    resources.set_world_size(world_size.positive_or_zero_if_missing());
  }
  resources.set_device(section["device"].choice<v1::DeviceKind>());
  resources.set_ranks_per_node(section["ranks_per_node"].positive_or_zero_if_missing());
  for (const std::string& node : section["nodes"].texts()) resources.add_nodes(node);
  for (const Field& id : section["gpu_ids"].one_or_many())
    resources.add_gpu_ids(id.required("a GPU's number").int32(0));
  if (section["gpu_ids"] && resources.gpu_ids().empty())
    section["gpu_ids"].expected("at least one GPU's number");
  resources.set_threads_per_rank(section["threads_per_rank"].or_auto().positive_or_zero_if_missing());
  resources.set_max_memory_per_device_bytes(section["max_memory_per_device"].size_bytes(0));
  resources.set_memory_bytes(section["memory"].size_bytes(0));
  if (section["memory"] && resources.memory_bytes() < kLeastMemoryLimit)
    section["memory"].expected("a size of at least 16MiB, with its unit, such as 64GiB");
}

void read_communication(const Field& field, const fs::path& folder, v1::Communication& communication) {
  const Section section = job_section(field);
  if (const Field backend = section["backend"]; backend.text().find_first_of("/.") != std::string::npos) {
    communication.set_backend(v1::BACKEND_PLUG_IN);
    communication.set_plug_in(backend.path(folder));
  } else {
    std::vector<std::string> names = names_of<v1::Backend>();
    std::ranges::replace(names, name_of(v1::BACKEND_PLUG_IN), std::string("a path like ./plug-in.so"));
    communication.set_backend(value_named<v1::Backend>(names[backend.choice(names)]).value());
  }
  if (to_lower(section["sync"].text()).starts_with("zero"))
    section["sync"].expected(
        "all_reduce, all_gather, or reduce_scatter, which is ZeRO-1; parallel.zero has the other stages");
  communication.set_sync(section["sync"].choice<v1::Sync>());
  communication.set_algorithm(section["algorithm"].choice<v1::Algorithm>());
  communication.set_bucket_bytes(section["bucket_size"].size_bytes(kDefaultBucketBytes));
  communication.set_max_chunk_bytes(section["max_chunk_size"].size_bytes(0));
  communication.set_overlap(section["overlap"].boolean(true));
  communication.set_timeout_ms(section["timeout"].duration(10min).count());
  read_compression(section["compression"], *communication.mutable_compression());
}

// A single time applies only to steps. The other phases take much longer, and keep their automatic deadlines.
void read_progress_timeout(const Field& field, v1::FaultTolerance& tolerance) {
  const auto read = [&](int phase, const Field& value) {
    if (!value.or_auto()) return;
    const Milliseconds time = parse_duration(value.text()).value_or(0ms);
    if (time < 1ms && value.text() != "never") value.expected("a time such as 5m, auto or never");
    (*tolerance.mutable_progress_timeout_ms())[phase] = time.count();
  };
  const bool is_by_phase = field && field.node()->kind == Kind::kMap;
  const Section phases(is_by_phase ? field : Field(nullptr, ""), names_of<v1::Phase>());
  for (int phase = 0; phase < v1::Phase_ARRAYSIZE; ++phase) {
    if (is_by_phase) {
      read(phase, phases[name_of(static_cast<v1::Phase>(phase))]);
    } else if (phase == v1::PHASE_STEP || field.text() == "never") {
      read(phase, field);
    }
  }
}

void read_fault_tolerance(const Field& field, const Task& task, v1::FaultTolerance& tolerance) {
  const Section section = job_section(field);
  tolerance.set_restarts_cold(!section["warm_restart"].boolean(true));
  tolerance.set_max_restarts(section["max_restarts"].int32(task.default_max_restarts));
  tolerance.set_forgive_after_ms(section["forgive_after"].duration(1h).count());
  for (const Field& code : section["fatal_exit_codes"].one_or_many())
    tolerance.add_fatal_exit_codes(code.int32(0));
  const Field every = section["checkpoint_every"];
  if (const auto steps = parse_integer(every.text())) {
    tolerance.set_checkpoint_every_steps(*steps);
  } else {
    if (every && !parse_duration(every.text())) every.expected("a number of steps, or a time such as 10m");
    tolerance.set_checkpoint_every_ms(every.duration(10min).count());
  }
  tolerance.set_keep_checkpoints(section["keep_checkpoints"].int32(3));
  const Field snapshots = section["snapshot_every"].or_auto();
  tolerance.set_never_snapshots(snapshots.text() == "never");
  tolerance.set_snapshot_every_steps(parse_integer(snapshots.text()).value_or(0));
  if (snapshots && !tolerance.never_snapshots() && tolerance.snapshot_every_steps() < 1)
    snapshots.expected("a number of steps, auto or never");
  read_progress_timeout(section["progress_timeout"], tolerance);
  // `auto` waits for as long as the job makes progress, and a user program need not report any.
  const Field grace = section["grace_period"];
  tolerance.set_is_grace_automatic(!task.runs_user_program && !grace.or_auto());
  if (!tolerance.is_grace_automatic()) tolerance.set_grace_period_ms(grace.duration(30s).count());
}

void read_monitoring(const Field& field, v1::Monitoring& monitoring) {
  const Section section = job_section(field);
  monitoring.set_disabled(!section["enabled"].boolean(true));
  monitoring.set_interval_ms(section["interval"].duration(kDefaultSamplingInterval).count());
  if (monitoring.interval_ms() == 0) section["interval"].expected("a time of at least 100ms");
  monitoring.set_omits_tensorboard(!section["tensorboard"].boolean(true));
  const Field steps = section["trace_steps"];
  if (!steps) return;
  if (steps.node()->kind != Kind::kList || steps.items().size() != 2 || steps.items()[0].integer(0) < 1)
    steps.expected("[first, last], counting from 1, such as [10, 12]");
  monitoring.set_first_traced_step(steps.items()[0].integer(0));
  monitoring.set_last_traced_step(steps.items()[1].integer(0));
}

void read_env(const Field& field, v1::Job& job) {
  if (!field) return;
  if (field.node()->kind != Kind::kMap) field.expected("a section of NAME: value");
  for (const YamlNode& entry : field.node()->children) {
    const Field value(&entry, "env." + entry.key);
    (*job.mutable_env())[entry.key] =
        value.required(R"(a value; write "" for an empty one, and quote "null" or "~")").text();
  }
}

}  // namespace

v1::Job read_job(const YamlNode& document, const fs::path& path) {
  const fs::path folder = fs::canonical(fs::absolute(path).parent_path());
  if (find_invalid_utf8(folder.native()) != std::string::npos)
    throw JobError("", "the folder's name is not UTF-8; rename it");
  const Section top = job_section(Field(&document, ""));

  v1::Job job;
  job.set_name(top["name"].text(printable(path.stem().string())));
  if (!top["output"] &&
      (job.name().find('/') != std::string::npos || job.name() == "." || job.name() == "..")) {
    throw JobError("name", "the name '{}' cannot name a folder under runs/; change it, or set output",
                   job.name());
  }
  job.set_output(top["output"] ? top["output"].path(folder) : resolve_path(folder, "runs/" + job.name()));
  job.set_priority(top["priority"].integer(0));
  job.set_time_limit_ms(top["time_limit"].duration(0ms).count());
  if (top["time_limit"] && job.time_limit_ms() == 0) top["time_limit"].expected("a time above 0");
  read_resources(top["resources"], *job.mutable_resources());
  read_parallel(top["parallel"], *job.mutable_parallel());
  job.mutable_parallel()->set_is_unstated(!top["parallel"] && job.resources().world_size() > 1);
  job.set_precision(top["precision"].choice<v1::Precision>());
  // Refuses unknown keys, even for a task that ignores the section.
  for (const char* key : {"generate", "export"}) job_section(top[key]);
  const Task& task = read_task(top);
  job.set_task(task.id);
  task.read_keys(top, folder, job);
  read_communication(top["communication"], folder, *job.mutable_communication());
  read_memory(top["memory"], *job.mutable_memory());
  // Only under `parallel: auto` does `none` differ from the default.
  if (!job.parallel().is_auto() && job.memory().offload() == v1::OFFLOAD_NONE)
    job.mutable_memory()->clear_offload();
  read_hardware(top["hardware"], *job.mutable_hardware());
  read_fault_tolerance(top["fault_tolerance"], task, *job.mutable_fault_tolerance());
  read_monitoring(top["monitoring"], *job.mutable_monitoring());
  read_env(top["env"], job);
  for (const std::string& earlier : top["after"].texts()) job.add_after(earlier);
  if (top["upload"].boolean(false)) job.mutable_upload();
  check_job(job);
  return job;
}

}  // namespace tlcoord
