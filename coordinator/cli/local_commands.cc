#include "common/base/gpus.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/model/model_config.h"
#include "common/output/job_data.h"
#include "common/plan/plan_json.h"
#include "common/plan/planner.h"
#include "common/spec/job_check.h"
#include "common/spec/job_file.h"
#include "common/weights/export.h"
#include "common/weights/lora_run.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_argument.h"
#include "coordinator/cli/local_model.h"
#include "coordinator/cli/log_printer.h"
#include "coordinator/cli/plan_text.h"
#include "coordinator/cli/private_cluster.h"
#include "coordinator/cli/progress_display.h"
#include "coordinator/cli/terminal.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/cli/upload.h"
#include "coordinator/core/placement.h"
#include "coordinator/web/website.h"
#include "proto/job/data.proto.h"
#include "proto/job/hardware.proto.h"
#include "proto/job/model.proto.h"
#include "proto/job/parallel.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

// No rank on a CPU reaches this, so a job whose hardware.teraflops does is meant for GPUs.
constexpr double kLeastGpuTeraflops = 10;

// A job for this machine: its model's folder must be here, and `device: auto` goes by the GPUs here.
struct LocalJob : JobFile {
  enum Purpose { kToRun, kToPlan };

  LocalJob(const Arguments& arguments, Purpose purpose) : JobFile(load_job(arguments)) {
    if (!notice.empty()) show_notice(notice);
    stated_length = job.data().sequence_length();
    if (task_of(job).has_model) locating([&] { look_at_files(purpose); });
    if (device_for(job, true) == v1::DEVICE_CUDA) survey = find_gpus();
    if (!task_of(job).runs_user_program) leave_out_old_gpus();
    const bool describes_gpu = purpose == kToPlan && job.hardware().teraflops() >= kLeastGpuTeraflops;
    job.mutable_resources()->set_device(device_for(job, describes_gpu || !survey.gpus.empty()));
    if (job.resources().device() == v1::DEVICE_CPU && is_unexpected(survey.why_none))
      show_notice("the job runs on CPUs, since " + survey.why_none);
    const auto& ids = job.resources().gpu_ids();
    for (const int id : ids) {
      const auto is_it = [&](const Gpu& gpu) { return gpu.id == id; };
      if (!survey.gpus.empty() && std::none_of(survey.gpus.begin(), survey.gpus.end(), is_it))
        show_notice(fmt::format("resources.gpu_ids names GPU {}, which this job cannot use{}; see nvidia-smi",
                                id, why_not_more()));
    }
    std::erase_if(survey.gpus, [&](const Gpu& gpu) {
      return !ids.empty() && std::count(ids.begin(), ids.end(), gpu.id) == 0;
    });
    const bool is_for_these_gpus = purpose == kToRun || (job.hardware().gpu().empty() && !describes_gpu);
    if (is_for_these_gpus && !survey.gpus.empty())
      job.mutable_hardware()->set_compute_capability(survey.gpus.front().compute_capability);
  }

  // Finds what the plan needs. Other faults of the files are left for the prepare step to report.
  void look_at_files(Purpose purpose) {
    const auto [earlier, settled] = find_local_model(job);
    job.mutable_model()->set_config_json(settled.model().config_json());
    if (!task_of(job).reads_datasets) return;
    try {
      const TemporaryFolder scratch("tlcoord-plan");
      const Notify quietly = [](const std::string& /*text*/) {};
      ActivityLine activity;
      const JobData data(settled, purpose == kToRun ? fs::path(job.output()) / "cache" : scratch.path(),
                         quietly, std::bind_front(&ActivityLine::show, &activity));
      job.mutable_data()->set_sequence_length(data.sequence_length(earlier));
      job.mutable_data()->set_has_examples(data.has_any_examples());
    } catch (const InputError& error) {
      if (purpose != kToPlan || stated_length != 0) return;
      show_notice(fmt::format(
          "the data cannot be read here, so this plan assumes the default data.sequence_length; a run on "
          "chats or examples takes the length of the longest example. The cause: {}",
          error.what()));
    }
  }

  // A rank on a GPU gets at most cores / GPUs threads, so that they fit on one NUMA node.
  int threads_per_rank() const {
    if (job.resources().device() == v1::DEVICE_CPU) return std::max(1, usable_cores() / world_size(job));
    return std::clamp<int>(usable_cores() / survey.gpus.size(), 1, kMostThreadsBesideAGpu);
  }

  void leave_out_old_gpus() {
    std::erase_if(survey.gpus, [&](const Gpu& gpu) {
      const std::string problem = why_too_old(gpu.name, gpu.compute_capability);
      if (!problem.empty()) survey.left_out.push_back(problem);
      return !problem.empty();
    });
    if (survey.gpus.empty() && survey.why_none.empty() && !survey.left_out.empty())
      survey.why_none = survey.left_out.back();
  }

  std::string why_not_more() const {
    return survey.left_out.empty() ? "" : fmt::format(" ({})", join(survey.left_out, "; "));
  }

  // With no GPU described, a job that this machine could run gets the plan that it would run with.
  v1::Plan plan_to_show() const {
    const bool states_memory =
        !job.hardware().gpu().empty() || job.resources().max_memory_per_device_bytes() > 0;
    if (job.resources().device() == v1::DEVICE_CPU || !task_of(job).has_model || states_memory)
      return plan_job(job);
    if (job.hardware().teraflops() == 0 && std::ssize(survey.gpus) >= world_size(job)) return plan_to_run();
    show_notice(
        "this plan takes the GPUs' memory to be unlimited; set hardware.gpu or "
        "resources.max_memory_per_device");
    return plan_job(job);
  }

  v1::Plan plan_to_run() const {
    if (job.resources().device() == v1::DEVICE_CPU)
      return plan_job(job, std::bind_front(&LocalJob::check_host_memory, this));
    if (!survey.why_none.empty())
      throw JobError("resources.device", "the job needs GPUs, but {}", survey.why_none);
    v1::Plan plan = plan_job(job, [&](const v1::Plan& candidate) { return check_gpu_memory(candidate); });
    if (const int count = static_cast<int>(survey.gpus.size()); count < world_size(job)) {
      throw JobError("parallel",
                     "the job needs {}, but this machine has {}{}{}; set resources.device to cpu, or change "
                     "the job to fit{}",
                     count_of(world_size(job), "GPU"), count,
                     job.resources().gpu_ids().empty() ? "" : " among resources.gpu_ids", why_not_more(),
                     suggest_smaller_layouts(job, count));
    }
    return plan;
  }

  std::string check_host_memory(const v1::Plan& plan) const {
    if (std::string problem = memory_limit_problem(job, plan); !problem.empty()) return problem;
    const int64_t ranks = Mesh::of(plan).size();
    if (peak_memory(plan) <= usable_memory_bytes() / ranks) return "";
    return fmt::format("a rank needs {}, and this machine has {} for {}", format_size(peak_memory(plan)),
                       format_size(usable_memory_bytes()), count_of(ranks, "rank"));
  }

  std::string check_gpu_memory(const v1::Plan& plan) const {
    for (int rank = 0; rank < std::min<int>(Mesh::of(plan).size(), survey.gpus.size()); ++rank) {
      const Gpu& gpu = survey.gpus[rank];
      if (const int64_t usable = usable_gpu_memory(gpu.memory_bytes); device_memory_needed(plan) > usable)
        return fmt::format("a rank needs {}, and GPU {} has {} usable",
                           format_size(device_memory_needed(plan)), gpu.id, format_size(usable));
    }
    return "";
  }

  GpuSurvey survey;
  int stated_length = 0;
};

}  // namespace

ExitStatus plan_command(const Arguments& arguments) {
  const LocalJob file(arguments, LocalJob::kToPlan);
  const v1::Plan plan = file.locating([&] { return file.plan_to_show(); });
  for (const std::string& notice : job_notices(file.job)) show_notice(notice);
  for (const std::string& notice : plan_notices(file.job, plan)) show_notice(notice);
  show_result(arguments.json ? to_json(plan) : to_text(plan, file.job) + explain(plan));
  return kExitOk;
}

ExitStatus run_command(const Arguments& arguments) {
  const std::optional<HostPort> http = http_address(arguments);
  LocalJob file(arguments, LocalJob::kToRun);
  v1::Job& job = file.job;
  const v1::Plan plan = file.locating([&] { return file.plan_to_run(); });
  // The workers share this machine's memory, which the coordinator cannot know.
  const bool has_chosen =
      has_chosen_layout(job, plan) && task_of(job).has_model && job.resources().world_size() != 0;
  if (const std::string notice = notice_of_chosen_layout(job, plan); !notice.empty()) show_notice(notice);
  if (has_chosen) keep_layout(plan, job);
  const auto sizes_of = [](const v1::Plan& each) {
    return std::tuple(each.micro_batch_size(), each.largest_micro_batch(), each.strategy(), each.zero(),
                      each.sequence_parallel());
  };
  if (sizes_of(plan) != sizes_of(plan_job(job))) keep_sizes(plan, job);
  if (!job.resources().nodes().empty())
    show_notice("resources.nodes does not apply to 'tlcoord run', whose workers are its own");
  job.mutable_resources()->clear_nodes();
  leave_out_cluster_keys(job);
  if (job.resources().threads_per_rank() == 0)
    job.mutable_resources()->set_threads_per_rank(file.threads_per_rank());
  const std::vector<Offer> offers = offers_for_workers(job, arguments.workers, file.survey.gpus);

  show(stdout, to_text(plan, job) + "\n");
  job.mutable_data()->set_sequence_length(file.stated_length);
  log::start("tlcoord", log::Level::kError);
  ProgressDisplay display(stdout);
  PrivateCluster cluster(offers);
  std::optional<Website> website;
  if (http)
    show(stdout, fmt::format("the dashboard is at {}\n\n", website.emplace(cluster.server(), *http).link()));
  const auto follow = [&](Client& client, const std::string& id) {
    if (!task_of(job).runs_user_program)
      return client.watch(id, [&](const v1::JobStatus& status) { display.update(status); });
    LogPrinter printer;
    v1::JobStatus last = follow_with_logs(client, id, std::bind_front(&LogPrinter::print, &printer));
    printer.finish();
    return last;
  };
  return display.finish(file.locating([&] { return cluster.run(job, follow); }));
}

ExitStatus export_command(const Arguments& arguments) {
  ExportSettings settings{.base = arguments.base, .threads = usable_cores()};
  if (!arguments.dtype.empty()) settings.dtype = kExportDtypes.at(arguments.dtype);
  if (!arguments.max_shard_size.empty())
    settings.max_shard_bytes = parse_size(arguments.max_shard_size).value_or(0);
  if (settings.max_shard_bytes <= 0)
    throw InputError("--max-shard-size is '{}'; give a size such as 2GB", arguments.max_shard_size);
  const auto write = [&](const fs::path& from) {
    if (!arguments.base.empty() && !is_lora_run(read_manifest(from).settings))
      throw InputError("{} is a checkpoint of a whole model, and needs no --base; remove that",
                       from.string());
    if (!arguments.adapter && arguments.base.empty()) settings.base = fetch_frozen_base(from);
    const auto exporter = arguments.adapter ? export_adapter : export_model;
    exporter(from, arguments.folder, settings);
  };
  const fs::path checkpoint = export_checkpoint(arguments.checkpoint, arguments.folder, write, show_notice);
  show(stdout, fmt::format("exported {} to {}\n", checkpoint.string(), arguments.folder));
  return kExitOk;
}

}  // namespace tlcoord
