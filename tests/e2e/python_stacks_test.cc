// Stacks of Python programs without PyTorch. tests/gpu/program_hangs.py has those with it.

#include "common/base/host.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

const std::string kStuck = R"(import os, signal, time
def stuck():
    print(os.getpid(), file=open("ready-" + os.environ["RANK"], "w"), flush=True)
    while True: time.sleep(1000)
def other():
    stuck()
print('{"step": 1}', file=open(os.environ["TL_PROGRESS_FILE"], "a"), flush=True)
if os.environ["RANK"] == "1":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid(), file=open("ready-1", "w"), flush=True); time.sleep(1000)
other()
)";

}  // namespace

TEST_CASE("stacks groups the ranks by the line that they are on") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  cluster.start_worker("b", 2);
  const PythonJob job(kStuck, 4);
  const std::string id = cluster.submit(job, {"fault_tolerance.grace_period=1s"});
  for (int rank = 0; rank < 4; ++rank) {
    const pid_t pid = job.pid_in(fmt::format("ready-{}", rank));
    eventually("its sleep", [&] { return process_state(pid) == 'S'; });
  }
  cluster.running(id);
  const Json groups = cluster.query({"stacks", id})["groups"];
  REQUIRE(groups.size() == 2);
  CHECK(groups[0]["ranks"] == Json::array({1}));
  CHECK_THAT(text_of(groups[0]["location"]), has("train.py:10 in <module>"));
  CHECK(groups[1]["threads"][0]["frames"][1]["function"] == "other");
  CHECK_THAT(cluster.call({"stacks", id}).out,
             has("ranks 0, 2 and 3 (3 ranks):\n") && has("train.py:4 in stuck"));

  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["state"] == "cancelled");
  CHECK_THAT(cluster.call({"logs", id, "--rank", "1"}).out,
             has("the grace period has run out") && has("train.py:10"));
  CHECK_THAT(cluster.call({"stacks", id}).err, has("has no ranks running"));
}

TEST_CASE("stacks are taken before a stalled program is stopped, and go into the report") {
  const PythonJob job(kStuck);
  const Result result = job.try_run({"fault_tolerance.progress_timeout=1s"});
  CHECK(result.code == 1);
  CHECK_THAT(result.err, has("rank 0 at ") && has("train.py:4 in stuck") && has("train.py:6 in other"));
}

TEST_CASE("stacks leaves a program alone that is not Python") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job("echo > ready; " + kIdle);
  const std::string id = cluster.submit(job, {});
  job.line_in("ready");
  cluster.running(id);
  CHECK_THAT(cluster.call({"stacks", id}).out, has("rank 0: no stack, since it runs no Python"));
  CHECK(cluster.status(id)["state"] == "running");
}

TEST_CASE("stacks does not end a program whose temporary folder has been removed") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const PythonJob job(R"(import os, shutil, time
shutil.rmtree(os.environ["TL_RANK_DIR"])
print(file=open("ready", "w"), flush=True)
time.sleep(1000))");
  const std::string id = cluster.submit(job, {});
  job.line_in("ready");
  cluster.running(id);
  CHECK_THAT(cluster.call({"stacks", id}).out, has("no stack, since cannot"));
  CHECK(cluster.status(id)["state"] == "running");
}

TEST_CASE("the Python client submits and follows a job") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job("echo $WORD; exit 3");
  const std::string script = R"(
import sys, tlcoord
client = tlcoord.Client(sys.argv[1])
job = client.submit(sys.argv[2], {"env.WORD": "a: b", "priority": 2})
print(job, client.wait(job)["state"], *client.logs(job), len(client.jobs()))
client.status("absent")
)";
  const Result result =
      Process(kPython, {"-B", "-c", script, cluster.with_config({}).back(), job / "job.json"},
              {{"PYTHONPATH", python_folder()}, {"PATH", sibling_program("tlcoord").parent_path()}})
          .wait();
  CHECK(result.out == "job-1 failed [rank 0] a: b\n 1\n");
  CHECK_THAT(result.err, has("CommandError: tlcoord: there is no job 'absent'"));
}

}  // namespace tlcoord::test
