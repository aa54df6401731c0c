#include "worker/engine/health/node_check.h"

#include <sys/prctl.h>
#include <unistd.h>
#include <csignal>
#include <fstream>
#include <future>
#include <thread>

#include "common/base/gpus.h"
#include "common/base/hash.h"
#include "common/base/log_file.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "worker/channel/link_check.h"
#include "worker/engine/health/device_tests.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kDeviceTimeout = std::chrono::minutes(2);
constexpr Milliseconds kScriptTimeout = std::chrono::minutes(5);
constexpr Milliseconds kPollPeriod{2};
constexpr int64_t kScriptTailBytes = 300;

// Kills a child that is not done by then. It does not wait for that, since a process can be stuck in a
// driver.
std::optional<ChildExit> wait_until(pid_t child, Time deadline) {
  for (; Clock::now() < deadline; std::this_thread::sleep_for(kPollPeriod)) {
    if (const std::optional<ChildExit> exit = try_reap(child)) return exit;
  }
  kill(-child, SIGKILL);
  kill(child, SIGKILL);
  return std::nullopt;
}

// With its instruction sets, which a virtual machine may hide, and which decide the order of sums.
std::string cpu_model() {
  std::map<std::string, std::string, std::less<>> first_cpu;
  std::ifstream cpus("/proc/cpuinfo");
  for (std::string line; std::getline(cpus, line) && !line.empty();)
    first_cpu.emplace(trim(split(line, ':').front()), trim(split(line, ':').back()));
  return one_line(fmt::format("{} ({})", first_cpu["model name"],
                              to_hex(checksum(first_cpu["flags"] + first_cpu["Features"])).substr(0, 4)));
}

// One device's tests, in a process of their own, so that a crash or a hang is a result like any other.
class DeviceProcess {
 public:
  DeviceProcess(v1::DeviceCheck device, const std::function<void(v1::DeviceCheck&)>& test)
      : result_(std::move(device)), pid_(fork()) {
    if (pid_ < 0) throw Error("cannot start a process: {}", errno_text());
    if (pid_ > 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      test(result_);
    } catch (const InputError& error) {  // such as a library that is not installed
      result_.set_why_skipped(one_line(error.what()));
    } catch (const std::exception& error) {
      result_.set_fault("fails: " + one_line(error.what()));
    }
    report_.write(result_.SerializeAsString());
    _exit(kExitOk);
  }

  v1::DeviceCheck finish() {
    const std::optional<ChildExit> exit = wait_until(pid_, deadline_);
    if (!exit) {
      result_.set_fault("hangs: its tests were not done in 2 minutes");
    } else if (exit->signal == SIGKILL || exit->signal == SIGTERM ||
               exit->code != 0) {  // by the OOM killer, the loader or the like
      result_.set_why_skipped("its tests were stopped from outside");
    } else if (exit->signal != 0) {
      result_.set_fault("fails: its tests crashed with " + signal_name(exit->signal));
    } else {
      result_.ParseFromString(report_.read_at(0, report_.size()));
    }
    return result_;
  }

 private:
  v1::DeviceCheck result_;
  File report_ = File::in_memory("a device's result");
  Time deadline_ = Clock::now() + kDeviceTimeout;
  pid_t pid_;
};

void test_gpu(const v1::CheckOrders::Gpu& gpu, v1::DeviceCheck& result) {
  result.set_fault(one_line(find_gpu_fault(gpu.uuid())));
  if (!result.fault().empty()) return;
  if (gpu.is_in_use()) throw InputError("a job is using it");
  if (const std::string problem = why_too_old(gpu.name(), gpu.compute_capability()); !problem.empty())
    throw InputError("{}", problem);
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", 1);
  setenv("CUDA_VISIBLE_DEVICES", gpu.selector().c_str(), 1);
  test_device(result);
}

void test_devices(const v1::CheckOrders& orders, v1::CheckResult& result) {
  v1::DeviceCheck cpu;
  cpu.set_model(cpu_model());
  *result.add_devices() = DeviceProcess(cpu, test_device).finish();
  std::vector<DeviceProcess> processes;
  for (const v1::CheckOrders::Gpu& gpu : orders.gpus()) {
    v1::DeviceCheck device;
    device.set_gpu_id(gpu.id());
    device.set_model(gpu.name());
    processes.emplace_back(device, std::bind_front(test_gpu, gpu));
  }
  for (DeviceProcess& process : processes) *result.add_devices() = process.finish();
}

// Returns what is wrong, or "".
std::string run_script(const std::string& script) {
  const File output = File::in_memory("the script's output");
  const std::optional<ChildExit> exit =
      wait_until(spawn({.arguments = {script}, .output = output.fd(), .errors = output.fd()}),
                 Clock::now() + kScriptTimeout);
  if (exit && exit->code == 0 && exit->signal == 0) return "";
  std::string how = "was not done in 5 minutes";
  if (exit)
    how = exit->signal != 0 ? "was killed by " + signal_name(exit->signal)
                            : fmt::format("exited with code {}", exit->code);
  const std::string last_line = split(tail_of_log(output.fd(), kScriptTailBytes), '\n').back();
  return one_line(fmt::format("its check script {}{}{}", how, last_line.empty() ? "" : ": ", last_line));
}

}  // namespace

v1::CheckResult check_node(const v1::CheckOrders& orders, const Notify& on_progress) {
  v1::CheckResult result;
  on_progress("testing its devices");
  test_devices(orders, result);

  on_progress("testing its links");
  std::vector<std::future<v1::LinkCheck>> links;
  for (const v1::SnapshotHolder& peer : orders.peers())
    links.push_back(std::async(std::launch::async, check_link, peer, orders.link_key()));
  for (std::future<v1::LinkCheck>& link : links) *result.add_links() = link.get();

  on_progress("running its check script");
  if (!orders.script().empty()) result.set_fault(run_script(orders.script()));
  return result;
}

}  // namespace tlcoord
