// What the keeper, the worker and the coordinator do for State, driven by the parts of it that need no
// PyTorch. tests/gpu/program_state.py runs State itself.

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

// It takes one snapshot, a step after the one that it resumes from, and then waits for the request to stop.
const std::string kOneStep = R"(
import os, time
from tlcoord._rank import folder, steps
from tlcoord._state import checkpoints, keeper, shards

link = keeper.Keeper()
settings = keeper.Settings(**link.call("describe"))
step, resumed = 1, ""
if settings.shards:
    snapshot = shards.Snapshot(link, settings.shards)
    step, resumed = snapshot.name.step + 1, snapshot.read(0, "weights").decode()
name = checkpoints.CheckpointName(link.call("claim")["generation"], step)
has_room = link.call("reserve", bytes=8192)
if has_room:
    slot = shards.Slot(settings.slots[0])
    slot.grow_to(8192)
    slot.seal(name, "empty", 0, {"weights": f"{resumed}{step}".encode()})
    link.call("label", slot=0, step=step)
steps.counter.commit({"step": step, "snapshot_step": step if has_room else 0})
steps.counter.flush()
print(has_room, os.getpid(), file=open(f"step-{step}", "w"), flush=True)
while not link.is_asked_to_stop():
    time.sleep(0.01)
folder.send_event(has_stopped=True)
)";

class WithState {
 public:
  void start(const Words& settings, const Words& flags = {}) {
    cluster.start_worker("a", 1, flags);
    cluster.start_worker("b", 1, flags);
    id = cluster.submit(job, settings);
    wait_for_step(1);
  }
  void wait_for_step(int step) const {
    eventually("the step", [&] { return cluster.status(id)["step"] == step; });
  }
  Words line_of(int step) const { return split(job.line_in(fmt::format("step-{}", step)), ' '); }

  TestCluster cluster{kQuickHeartbeats};
  const PythonJob job{kOneStep};
  std::string id;
};

}  // namespace

TEST_CASE_METHOD(WithState, "a program's snapshot outlives its rank and its node, and ends as a checkpoint") {
  start({"fault_tolerance.max_restarts=2"});
  kill(std::stoi(line_of(1)[1]), SIGKILL);
  wait_for_step(2);
  cluster.worker(cluster.status(id)["ranks"][0]["node"]).signal(SIGKILL);
  wait_for_step(3);
  CHECK(cluster.status(id)["failures"][1]["recovery_seconds"].is_number());
  kill(std::stoi(line_of(3)[1]), SIGKILL);
  CHECK_THAT(text_of(cluster.finish(id)["reason"]),
             has("no restart is left") && has("a resume starts from step 3"));
  CHECK(contents(job.checkpoint("step-00000003-gen-3") / "weights") == "123");
}

TEST_CASE_METHOD(WithState,
                 "a program that has committed is moved by a drain, and asked to stop, not signalled") {
  start({});
  cluster.call({"drain", cluster.status(id)["ranks"][0]["node"]});
  wait_for_step(2);
  cluster.call({"cancel", id});
  const Json status = cluster.finish(id);
  CHECK(status["reason"] == "saved at step 2; the same job resumes from there");
  CHECK(status["restarts"] == 0);
  CHECK(contents(job.checkpoint("step-00000002-gen-2") / "weights") == "12");
}

TEST_CASE_METHOD(WithState, "a program's snapshot is not written to a folder that another job has taken") {
  start({});
  fs::remove_all(job.output());
  cluster.call({"cancel", id});
  CHECK_THAT(text_of(cluster.finish(id)["reason"]), has("has been deleted") && has("step 1 was not saved"));
  CHECK(!path_exists(job.output()));
}

TEST_CASE_METHOD(WithState, "a program's snapshots stay within --snapshot-memory") {
  start({}, {"--snapshot-memory", "12KiB"});
  CHECK(line_of(1)[0] == "False");
}

}  // namespace tlcoord::test
