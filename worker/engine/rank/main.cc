// tlrank: one rank of the built-in engine, or an errand. This is the only place that picks a device and a
// backend.

#include <unistd.h>

#include <csignal>
#include <optional>

#include "common/base/log.h"
#include "common/base/text.h"
#include "common/plan/settings.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "proto/job/communication.proto.h"
#include "proto/job/resources.proto.h"
#include "worker/engine/backend/backend.h"
#include "worker/engine/collectives/collectives_task.h"
#include "worker/engine/errand/errand.h"
#include "worker/engine/infer/tasks.h"
#include "worker/engine/rank/worker_channel.h"
#include "worker/engine/runtime/base_model.h"
#include "worker/engine/train/trainer.h"

namespace tlcoord {
namespace {

Outcome run_task(const Rank& rank, SnapshotFiles& snapshot_files, TrainingMemory& memory) {
  if (task_of(rank.start.job()).has_model && !rank.start.plan().has_architecture())
    throw InputError("the coordinator is of an earlier release than {}; upgrade it, and submit the job again",
                     rank.start.node());
  switch (rank.start.job().task()) {
    case v1::TASK_TRAIN: return train(rank, snapshot_files, memory);
    case v1::TASK_EVALUATE: return evaluate(rank);
    case v1::TASK_GENERATE: return generate(rank);
    case v1::TASK_COLLECTIVES: return check_collectives(rank);
    default: throw Error("tlrank does not run this task");
  }
}

BackendOptions backend_options(WorkerChannel& worker) {
  const v1::RankStart& start = worker.start();
  const v1::Communication& communication = start.job().communication();
  const int first = start.rank() - start.local_rank();
  return {.self = {start.rank(), start.node(), start.address(), Milliseconds(communication.timeout_ms()),
                   static_cast<Algorithm>(communication.algorithm()), worker.abort_token()},
          .store = worker,
          .threads = start.threads(),
          .gpu = start.local_rank(),
          .notify = [&worker](const std::string& notice) { worker.notify(notice); },
          .shares_memory_with = communication.backend() == v1::BACKEND_AUTO
                                    ? Range{first, first + start.local_world_size()}
                                    : Range{}};
}

// Opens the device too, unless the process has done so as a spare or in an earlier attempt.
void connect_backend(WorkerChannel& worker, Backend& backend) {
  const v1::RankStart& start = worker.start();
  const BackendOptions options = backend_options(worker);
  if (backend.device) {
    backend.connect = backend.reconnect(options);
  } else {
    backend = is_on_gpus(start.plan()) ? open_cuda_backend(options) : open_cpu_backend(options);
  }
  if (const v1::Communication& communication = start.job().communication();
      communication.backend() == v1::BACKEND_PLUG_IN)
    use_plug_in(communication.plug_in(), options, is_on_gpus(start.plan()), backend);
}

void prepare_spare(WorkerChannel& worker, Backend& backend) {
  const v1::RankStart& start = worker.start();
  try {
    if (is_on_gpus(start.plan())) load_cuda_library(start.node());
    if (start.engine_spare() == v1::ENGINE_SPARE_WITH_GPU_CONTEXT) connect_backend(worker, backend);
  } catch (const Error& error) {
    worker.notify(
        fmt::format("a spare on {} has no GPU context, so a failed rank there takes longer to replace: {}",
                    start.node(), error.what()));
  }
}

// Returns only if the attempt has failed elsewhere, and this rank has survived it.
void run_attempt(WorkerChannel& worker, Backend& backend, TrainingMemory& memory) {
  const v1::RankStart& start = worker.start();
  log::info("rank {} ({}) of {}, attempt {}, on {} with {}", start.rank(),
            Mesh::of(start.plan()).place_of(start.rank()), start.attempt().job(), start.attempt().number(),
            start.node(),
            is_on_gpus(start.plan()) ? "GPU " + start.gpus(start.local_rank())
                                     : count_of(start.threads(), "thread"));
  // Outside the try block, so that the sockets stay open until the worker knows why we leave.
  std::optional<Groups> groups;
  try {
    connect_backend(worker, backend);
    backend.device->limit_memory(INT64_MAX);
    groups.emplace(start.plan(), start.rank(), start.node(), *backend.device, backend.connect,
                   worker.abort_token());
    const int64_t limit = start.job().resources().max_memory_per_device_bytes();
    backend.device->limit_memory(limit > 0 ? limit : INT64_MAX);
    std::jthread following = worker.follow(*groups);
    groups->await_all();  // a first report makes the worker drop rendezvous keys that a peer may still need
    const v1::RankStart located = with_hub_model(start, *groups, worker);
    const Outcome outcome =
        run_task({located, *backend.device, *groups, worker}, worker.snapshot_files(), memory);
    following = {};
    // NCCL's last sends may still be in this process.
    if (is_on_gpus(start.plan())) groups.reset();
    if (outcome == Outcome::kStopped) worker.leave(v1::ExitReason::STOPPED, "saved and stopped on SIGTERM");
    _exit(kExitOk);
  } catch (const std::exception& error) {
    worker.give_up(error);
  }
  groups.reset();
  backend.connect = {};
  backend.device->drain();
}

[[noreturn]] void run_rank(WorkerChannel& worker) {
  // These outlive an attempt.
  Backend backend;
  TrainingMemory memory;
  if (worker.start().engine_spare() != v1::ENGINE_SPARE_NONE) {
    prepare_spare(worker, backend);
    worker.wait_as_spare();
  }
  while (true) {
    run_attempt(worker, backend, memory);
    const v1::Survivor survivor = memory.state.describe();
    log::info("the attempt has failed; waiting for the next{}",
              survivor.step() > 0 ? fmt::format(", with the state of step {}", survivor.step()) : "");
    worker.wait_as_survivor(survivor);
  }
}

}  // namespace
}  // namespace tlcoord

int main() {
  using namespace tlcoord;
  // Both should come back as errors from the write that caused them.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    log::start("tlrank");
    RankChannel channel("tlrank");
    const std::optional<v1::ToRank> first = channel.receive();
    if (!first) return kExitFailed;
    if (first->has_errand()) return run_errand(first->errand(), channel);
    WorkerChannel worker(channel, first->start());
    run_rank(worker);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tlrank: {}\n", error.what());
    return exit_status_for(error);
  }
}
