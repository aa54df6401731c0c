#include "coordinator/cli/private_cluster.h"

#include <sys/wait.h>
#include <unistd.h>

#include "common/base/arithmetic.h"
#include "common/base/host.h"
#include "common/base/text.h"
#include "common/plan/mesh.h"
#include "common/rpc/resolver.h"
#include "common/service/service_manager.h"
#include "common/spec/job_check.h"
#include "coordinator/cli/text_output.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kStartPollPeriod{2};

}  // namespace

std::vector<Offer> offers_for_workers(const v1::Job& job, int workers, const std::vector<Gpu>& gpus) {
  const int world = world_size(job);
  const int per_node = job.resources().ranks_per_node();
  if (workers < 1 || workers > world) {
    throw InputError("--workers is {}, but the job has {}; give 1 to {}", workers, count_of(world, "rank"),
                     world);
  }
  if (per_node > 0 && ceil_div(world, per_node) != workers) {
    throw InputError("{} at resources.ranks_per_node {} take --workers {}, not {}", count_of(world, "rank"),
                     per_node, ceil_div(world, per_node), workers);
  }
  const int whole_groups = Mesh::of(job.parallel(), data_parallel_size(job)).tensor_granule();
  const int granule = world / whole_groups >= workers ? whole_groups : 1;
  std::vector<Offer> offers;
  auto next_gpu = gpus.begin();
  for (int index = 0; index < workers; ++index) {
    const int64_t ranks = per_node > 0 ? chunk(world, per_node, index).size()
                                       : granule * even_share(world / granule, workers, index).size();
    Offer& offer = offers.emplace_back(Offer{static_cast<int>(ranks) * job.resources().threads_per_rank()});
    offer.gpus.emplace();
    while (std::ssize(*offer.gpus) < ranks && next_gpu != gpus.end())
      offer.gpus->push_back(next_gpu++->selector);
  }
  return offers;
}

PrivateCluster::PrivateCluster(const std::vector<Offer>& offers)
    : folder_("tlcoord-run"),
      server_({.state_dir = folder_.path(), .listen = {"127.0.0.1", 0}}),
      client_(read_access_file(folder_.path() / "client.yaml")) {
  std::signal(SIGPIPE, SIG_IGN);
  for (const Offer& offer : offers) workers_.push_back({fmt::format("worker-{}", workers_.size()), offer});
}

PrivateCluster::~PrivateCluster() {
  for (const Worker& worker : workers_) {
    if (worker.pid == 0) continue;
    kill(worker.pid, SIGKILL);  // it keeps nothing, and any ranks die with it
    waitpid(worker.pid, nullptr, 0);
  }
}

v1::JobStatus PrivateCluster::run(
    const v1::Job& job, const std::function<v1::JobStatus(Client&, const std::string& id)>& follow) {
  for (Worker& worker : workers_) start(worker);
  wait_for_workers();
  const std::string id = client_.submit(job, false).job();
  const auto remove_folder = [&] {
    std::error_code ignored;
    fs::remove_all(folder_.path(), ignored);  // workers and ranks die with this process
  };
  return attendance_.attend(
      client_, id, [&] { return follow(client_, id); }, [&] { restart_killed_workers(); }, remove_folder);
}

void PrivateCluster::start(Worker& worker) {
  const File log(folder_.path() / (worker.name + ".log"), O_WRONLY | O_CREAT | O_TRUNC);
  Environment environment = current_environment();
  for (const char* name : kServiceManagerVariables) environment.erase(name);
  forget_resolver_choice(environment);
  if (worker.offer.gpus) environment["CUDA_VISIBLE_DEVICES"] = join(*worker.offer.gpus, ",");
  Launch launch{
      .arguments = {sibling_program("tlworker"), "--config", folder_.path() / "worker.yaml", "--state-dir",
                    folder_.path() / worker.name, "--name", worker.name, "--advertise", "127.0.0.1",
                    "--cpu-slots", std::to_string(worker.offer.cpu_slots), "--no-checks"},
      .environment = environment,
      .output = log.fd(),
      .errors = log.fd()};
  if (worker.offer.shares_input) {
    launch.arguments.emplace_back("--share-stdin");
    launch.input = STDIN_FILENO;
    launch.starts_session = true;  // or the terminal would suspend a rank that reads from it
  }
  worker.pid = spawn(launch);
}

// Restarts workers that a signal has killed, as systemd would. A worker that exits by itself would only fail
// again.
void PrivateCluster::restart_killed_workers() {
  for (Worker& worker : workers_) {
    const std::optional<ChildExit> exit = try_reap(worker.pid);
    if (!exit) continue;
    worker.pid = 0;
    if (exit->code != 0 || (exit->signal != 0 && exit->signal != SIGKILL && exit->signal != SIGTERM)) {
      throw Error("{} failed: {}", worker.name,
                  trim(File::open_to_read(folder_.path() / (worker.name + ".log")).read_at(0, 4096)));
    }
    start(worker);
  }
}

void PrivateCluster::wait_for_workers() {
  while (client_.nodes().nodes_size() < std::ssize(workers_)) {
    if (attendance_.is_asked_to_stop(kStartPollPeriod)) throw Error("stopped before the job began");
    restart_killed_workers();
  }
}

}  // namespace tlcoord
