#include "worker/keeper/environment.h"

#include <absl/strings/str_replace.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/plan/mesh.h"
#include "proto/job.proto.h"
#include "proto/job/command.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

Environment environment_of(const v1::RankStart& start, const RankFolder& folder, const HostPort& master) {
  Environment all = current_environment();
  if (const v1::Caller& caller = start.job().caller(); caller.uid() == geteuid()) {
    for (const auto& variable : caller.env()) all[variable.first] = variable.second;
  }
  for (const auto& variable : start.job().env()) {
    const std::string& name = variable.first;
    const bool is_workers = name == "TL_WORKER" || name == "CUDA_VISIBLE_DEVICES" ||
                            (name == "CUDA_DEVICE_ORDER" && !start.gpus().empty());
    if (!is_workers) all[name] = variable.second;
  }
  // An uploaded job may come from a machine whose programs lie elsewhere.
  if (const char* own = std::getenv("PATH"); own != nullptr && start.job().has_upload() && all["PATH"] != own)
    all["PATH"] += fmt::format(":{}", own);
  const auto set = [&](const char* name, const auto& value) { all[name] = fmt::format("{}", value); };
  const v1::Command& command = start.job().command();
  const Mesh mesh = Mesh::of(start.plan());
  for (const char* name : {"RANK", "ROLE_RANK"}) set(name, start.rank());
  for (const char* name : {"WORLD_SIZE", "ROLE_WORLD_SIZE"}) set(name, mesh.size());
  for (const char* name : {"TORCHELASTIC_RESTART_COUNT", "TL_ATTEMPT"}) set(name, start.attempt().number());
  set("LOCAL_RANK", start.local_rank());
  set("LOCAL_WORLD_SIZE", start.local_world_size());
  set("GROUP_RANK", start.node_rank());
  set("GROUP_WORLD_SIZE", start.node_count());
  set("ROLE_NAME", command.role());
  set("MASTER_ADDR", master.host);
  set("MASTER_PORT", master.port);
  set("TORCHELASTIC_MAX_RESTARTS", start.job().fault_tolerance().max_restarts());
  set("TORCHELASTIC_RUN_ID", command.run_id().empty() ? start.attempt().job() : command.run_id());
  set("TORCHELASTIC_ERROR_FILE", folder.error().string());
  set("TORCHELASTIC_USE_AGENT_STORE", "False");
  set("TL_JOB_ID", start.attempt().job());
  set("TL_OUTPUT", start.job().output());
  set("TL_DP_RANK", mesh.coordinate_of(start.rank())[Axis::kDp]);
  set("TL_TP_RANK", mesh.coordinate_of(start.rank())[Axis::kTp]);
  set("TL_PP_RANK", mesh.coordinate_of(start.rank())[Axis::kPp]);
  set("TL_CP_RANK", mesh.coordinate_of(start.rank())[Axis::kCp]);
  set("TL_PLAN_FILE", folder.plan().string());
  set("TL_PROGRESS_FILE", folder.progress().string());
  set("PWD", command.workdir());
  set("TL_RANK_DIR", folder.path().string());
  set("TL_KEEPER_PID", getpid());
  // First, so that Python finds our sitecustomize, which then runs any other.
  std::string& python_path = all["PYTHONPATH"];
  python_path = python_folder().string() + (python_path.empty() ? "" : ":" + python_path);
  if (!command.leaves_threads_unset()) all.emplace("OMP_NUM_THREADS", std::to_string(start.threads()));
  all.emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  all.emplace("PYTHONUNBUFFERED", "1");
  if (const std::string interface = interface_with(start.address()); !interface.empty()) {
    all.emplace("NCCL_SOCKET_IFNAME", "=" + interface);
    all.emplace("GLOO_SOCKET_IFNAME", interface);
  }
  return all;
}

}  // namespace

Launch program_launch(const v1::RankStart& start, const RankFolder& folder, const HostPort& master) {
  const v1::Command& command = start.job().command();
  if (chdir(command.workdir().c_str()) != 0)
    throw InputError("cannot enter the workdir, {}: {}; every node needs it", command.workdir(),
                     errno_text());
  Launch launch{.arguments = {command.words().begin(), command.words().end()},
                .environment = environment_of(start, folder, master),
                .input = STDIN_FILENO};
  if (command.expands_local_rank()) {
    for (std::string& word : launch.arguments)
      absl::StrReplaceAll({{"${local_rank}", std::to_string(start.local_rank())}}, &word);
  }
  const auto path = launch.environment.find("PATH");
  launch.arguments[0] =
      find_program(command.words(0), path != launch.environment.end() ? path->second : "/usr/bin:/bin");
  if (launch.arguments[0].empty()) {
    throw InputError(
        "there is no program '{}' that may be run, in {}; give its path, such as ./{}, or set env.PATH",
        command.words(0), command.words(0).find('/') == std::string::npos ? "the PATH" : command.workdir(),
        fs::path(command.words(0)).filename().string());
  }
  return launch;
}

}  // namespace tlcoord
