// tlrank: one rank of the built-in engine. This is the only place that picks a device and a backend.

#include <unistd.h>

#include <csignal>
#include <optional>

#include "common/base/log.h"
#include "common/base/text.h"
#include "worker/engine/comm/gloo_backend.h"
#include "worker/engine/device/cpu/cpu_device.h"
#include "worker/engine/rank/worker_channel.h"
#include "worker/engine/train/trainer.h"

namespace tlcoord {
namespace {

[[noreturn]] void run_rank(WorkerChannel& worker) {
  const v1::RankStart& start = worker.start();
  const Coordinate at = Mesh::of(start.plan()).coordinate_of(start.rank());
  log::info("rank {} (dp {}, tp {}, pp {}) of {}, attempt {}, on {} with {}", start.rank(), at.dp, at.tp,
            at.pp, start.attempt().job(), start.attempt().number(), start.node(),
            count_of(start.threads(), "thread"));

  // Outside the try block, so that the sockets stay open until the worker knows why we leave.
  CpuDevice device(start.threads());
  std::optional<Groups> groups;
  try {
    const Milliseconds timeout(start.job().communication().timeout_ms());
    groups.emplace(start.plan(), start.rank(), device,
                   gloo_backend({start.rank(), start.node(), start.address(), timeout}, worker));
    if (train(start, device, *groups, worker) == Outcome::kStopped)
      worker.leave(v1::Farewell::STOPPED, "saved and stopped on SIGTERM");
  } catch (const std::exception& error) {
    worker.fail(error);
  }
  _exit(kExitOk);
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
    WorkerChannel worker;
    run_rank(worker);
  } catch (const std::exception& error) {
    fmt::print(stderr, "tlrank: {}\n", error.what());
    return exit_status_for(error);
  }
}
