#include "worker/daemon/node_description.h"

#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/text.h"

namespace tlcoord {

std::string choose_address(const DaemonOptions& options, const Access& access) {
  if (options.advertise.empty()) {
    std::string address = local_address_towards(access.address);
    if (!address.empty()) return address;
    throw AccessError(
        "cannot find a route to the coordinator at {}; check the address in {}, or give --advertise to start "
        "anyway",
        access.address.to_string(), access.source.string());
  }
  if (!is_ip_address(options.advertise) || is_wildcard(options.advertise)) {
    throw InputError("--advertise must be one IP address of this node, not '{}'", options.advertise);
  }
  if (const std::string problem = listen_problem({options.advertise, 0}); !problem.empty()) {
    throw InputError("--advertise {} is not an address of this node ({}); ranks must listen on it",
                     options.advertise, problem);
  }
  return options.advertise;
}

v1::NodeInfo describe_node(const DaemonOptions& options, const std::string& address, int snapshot_port,
                           const GpuSurvey& survey) {
  const fs::path identity = options.state_dir / "identity";
  if (!path_exists(identity)) write_file_atomically(identity, random_hex(2));
  v1::NodeInfo info;
  info.set_name(options.name);
  info.set_address(address);
  info.set_snapshot_port(snapshot_port);
  info.set_snapshot_memory_bytes(options.snapshot_memory_bytes);
  info.set_identity(read_text_file(identity, 1024));
  info.set_incarnation(random_hex(2));
  info.set_cpu_slots(options.cpu_slots);
  info.set_cpu_cores(usable_cores());
  info.set_cpu_peak_flops(peak_flops_of_core());
  info.set_cpu_doubles_in_bf16(cores_double_in_bf16());
  info.set_memory_bytes(usable_memory_bytes());
  info.set_can_switch_user(geteuid() == 0);
  info.set_runs_checks(!options.skips_checks);
  // Not in the state folder, which jobs' users must not enter.
  const fs::path usual_work_dir = "/var/tmp/tlworker-" + to_hex(checksum(info.identity()));
  info.set_work_dir(options.work_dir.empty() ? usual_work_dir : fs::absolute(options.work_dir));
  for (const Gpu& found : survey.gpus) {
    v1::Gpu& gpu = *info.add_gpus();
    gpu.set_id(found.id);
    gpu.set_uuid(found.uuid);
    gpu.set_name(found.name);
    gpu.set_selector(found.selector);
    gpu.set_memory_bytes(found.memory_bytes);
    gpu.set_compute_capability(found.compute_capability);
  }
  for (const std::string& problem : survey.left_out) log::warning("a GPU is not offered: {}", problem);
  info.set_why_no_gpus(survey.why_none);
  log::info("worker {} at {}, with {} and {}", info.name(), info.address(),
            count_of(info.cpu_slots(), "CPU slot"),
            survey.gpus.empty() ? "no GPU: " + survey.why_none : count_of(info.gpus_size(), "GPU"));
  return info;
}

}  // namespace tlcoord
