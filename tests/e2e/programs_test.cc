// Command jobs: what they are given, how they are scheduled, and what is said when they fail.

#include <sched.h>

#include <set>

#include "common/base/host.h"
#include "tests/support/scripts.h"

namespace tlcoord::test {

TEST_CASE(
    "a program gets torchrun's variables and ours, its exact arguments, and none of the worker's access") {
  TestCluster cluster;
  const Environment worker = {{"TLCOORD_CONFIG", "secret"}, {"KEPT", "worker's"}, {"LAID", "worker's"}};
  cluster.start_worker("a.invalid", 2, {}, worker);
  cluster.start_worker("b.invalid", 2, {}, worker);
  const ScriptJob job(R"(env > env$RANK; ls /proc/self/fd > fds; cp $TL_PLAN_FILE plan$RANK.json
                         echo '{"step": 7, "loss": 2.5}' >> $TL_PROGRESS_FILE)",
                      4);
  const Json status = cluster.finish(
      cluster.submit(job, {"parallel.tp=2", "env.LAID=a b;$c", "env.NCCL_SOCKET_IFNAME=mine"}));
  CHECK((status["state"] == "succeeded" && status["step"] == 7 && status["loss"] == 2.5 &&
         status["owner"] == "client"));
  const std::string variables = "\n" + contents(job / "env3");
  for (const char* line : {"RANK=3",
                           "WORLD_SIZE=4",
                           "LOCAL_RANK=1",
                           "LOCAL_WORLD_SIZE=2",
                           "GROUP_RANK=1",
                           "GROUP_WORLD_SIZE=2",
                           "ROLE_NAME=default",
                           "MASTER_ADDR=127.0.0.1",
                           "TORCHELASTIC_MAX_RESTARTS=0",
                           "TORCHELASTIC_RUN_ID=job-1",
                           "TL_DP_RANK=1",
                           "TL_TP_RANK=1",
                           "TL_PP_RANK=0",
                           "TL_CP_RANK=0",
                           "TL_ATTEMPT=0",
                           "CUDA_VISIBLE_DEVICES=",
                           "KEPT=worker's",
                           "LAID=a b;$c",
                           "GLOO_SOCKET_IFNAME=lo",
                           "NCCL_SOCKET_IFNAME=mine"})
    CHECK_THAT(variables, has(fmt::format("\n{}\n", line)));
  CHECK_THAT(variables, !has("TLCOORD_CONFIG") && !has("tlw_") && !has("GRPC_DNS_RESOLVER"));
  CHECK(json_in(job / "plan3.json")["groups"]["tp"].dump() == "[[0,1],[2,3]]");
  CHECK(contents(job / "fds").ends_with("2\n3\n"));  // 3 is ls's own

  const Result echoed = job.run(
      {R"(command=[printf, "<%s>", "", "$HOME", 1e-4, "a b"])", "resources.world_size=1", "precision=bf16"});
  CHECK_THAT(echoed.out, has("[rank 0] <><$HOME><1e-4><a b>"));
  CHECK_THAT(echoed.err, has("precision: no effect on a job with a command"));
}

TEST_CASE("a worker's slots follow its affinity") {
  TestCluster cluster;
  const Process worker("/usr/bin/taskset",
                       {"--cpu-list", std::to_string(sched_getcpu()), sibling_program("tlworker"), "--config",
                        cluster / "state/worker.yaml", "--state-dir", cluster / "worker"});
  eventually("the worker", [&] { return !cluster.query({"nodes"}).empty(); });
  CHECK(cluster.query({"nodes"})[0]["cpu_slots"] == 1);
}

TEST_CASE("a program or folder that is missing fails the job once") {
  const ScriptJob job("true");
  CHECK_THAT(job.try_run({"command=[no-such-program]"}).err,
             has("no program 'no-such-program'") && !has("attempt 1"));
  CHECK_THAT(job.try_run({"workdir=absent"}).err, has("cannot enter the workdir"));
  CHECK_THAT(job.try_run({"command=python train.py"}).err, has("no shell is involved"));
  CHECK_THAT(job.try_run({"train.steps=1"}).err, has("a job with a command has no train"));
}

TEST_CASE("each attempt has a fresh port and one report, and the others stop and restart with it") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  cluster.start_worker("b", 3);
  const ScriptJob job(R"(echo $MASTER_PORT > port.$TL_ATTEMPT.$RANK
      [ $TL_ATTEMPT = 5 ] && exit 0
      [ $RANK = $TL_ATTEMPT ] || exec sleep 1000
      until [ $(cat port.$TL_ATTEMPT.* | wc -l) = 5 ]; do sleep 0.01; done
      echo noise; echo "it broke $RANK" >&2; exit 7)",
                      5);
  const Json status = cluster.finish(cluster.submit(job, {"fault_tolerance.max_restarts=5"}));
  REQUIRE((status["state"] == "succeeded" && status["failures"].size() == 5));
  std::set<std::string> ports;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const Json& failure = status["failures"][attempt];
    CHECK((failure["rank"] == attempt && failure["cause"] == "exit" &&
           failure["node"] == (attempt < 3 ? "b" : "a")));
    CHECK_THAT(text_of(failure["detail"]),
               has("code 7") && has(fmt::format("it broke {}", attempt)) && !has("noise"));
    CHECK(job.line_in(fmt::format("port.{}.0", attempt)) == job.line_in(fmt::format("port.{}.4", attempt)));
    ports.insert(job.line_in(fmt::format("port.{}.0", attempt)));
  }
  CHECK(ports.size() > 1);
}

TEST_CASE("a peer's connection error is a consequence, even when it comes first") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const ScriptJob job(R"(if [ $RANK = 0 ]; then echo "RuntimeError: Connection closed by peer" >&2; exit 1; fi
      until [ -e go ]; do sleep 0.01; done
      echo '{"message": {"extraInfo": {"py_callstack": "ValueError: mine"}}}' > $TORCHELASTIC_ERROR_FILE
      kill -KILL $$)",
                      2);
  const std::string id = cluster.submit(job, {"fault_tolerance.max_restarts=0"});
  eventually("rank 0's exit", [&] { return cluster.status(id)["ranks"][0]["state"] == "stopped"; });
  job.write("go", "");
  const Json failures = cluster.finish(id)["failures"];
  REQUIRE(failures.size() == 1);
  CHECK((failures[0]["rank"] == 1 && failures[0]["cause"] == "signal"));
  CHECK_THAT(text_of(failures[0]["detail"]), has("SIGKILL") && has("ValueError: mine") && !has("memory"));
}

TEST_CASE(
    "a rank that has raised is the cause though it is slow to exit, and a survived error excuses none") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const ScriptJob slow(
      R"sh(if [ $RANK = 1 ]; then printf 'Traceback (most recent call last):\nValueError\n' >&2; touch raised; exec sleep 1000; fi
      until [ -e raised ]; do sleep 0.01; done; echo "Connection closed by peer" >&2; exit 1)sh",
      2);
  const Json failure =
      cluster.finish(cluster.submit(slow, {"fault_tolerance.max_restarts=0"}))["failures"][0];
  CHECK(failure["rank"] == 1);
  CHECK_THAT(text_of(failure["detail"]), has("had raised an error") && has("ValueError"));

  const ScriptJob survivor("printf 'Connection reset by peer, retrying\\nfatal: bad data\\n' >&2; exit 1");
  CHECK(cluster.finish(cluster.submit(survivor, {"fault_tolerance.max_restarts=0"}))["ranks"][0]["state"] ==
        "failed");
}

TEST_CASE("fatal_exit_codes stops retries, and a lost race for the port costs none") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(
      R"([ $TL_ATTEMPT = 0 ] && echo "port: $MASTER_PORT, address already in use" >&2; exit $((TL_ATTEMPT + 1)))");
  const Json status =
      cluster.finish(cluster.submit(job, {"fault_tolerance={fatal_exit_codes: [3], max_restarts: 3}"}));
  CHECK((status["attempt"] == 2 && status["restarts"] == 1 && status["failures"].size() == 2));
  CHECK_THAT(text_of(status["reason"]), has("code 3, which is among fatal_exit_codes"));
}

TEST_CASE("a signal reaches every rank once, also across a restart of the coordinator") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  cluster.start_worker("b", 1);
  const ScriptJob job("trap 'echo 1 >> got$RANK' USR1; trap 'exit 0' USR2; echo $$ > pid$RANK; " + kIdle, 2);
  const std::string id = cluster.submit(job, {});
  CHECK(cluster.running(id)["ranks"][1]["pid"] == job.pid_in("pid1"));
  job.line_in("pid0");
  CHECK(cluster.call({"signal", id, "usr1"}).code == 0);
  job.line_in("got0");
  cluster.start_coordinator();
  CHECK_THAT(cluster.call({"signal", id, "USR3"}).err, has("is no signal"));
  CHECK(cluster.call({"signal", id, "SIGUSR2"}).code == 0);
  CHECK(cluster.finish(id)["attempt"] == 0);
  CHECK(contents(job / "got0") + contents(job / "got1") == "1\n1\n");
  CHECK_THAT(cluster.call({"signal", id, "USR1"}).err, has("only a running job"));
}

TEST_CASE("drains are free, last through a restart, and cost the engine no step") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  cluster.start_worker("b", 1);
  const JobFolder engine;
  const ScriptJob program("trap 'exit 0' TERM; echo > up$TL_ATTEMPT; " + kIdle);
  const bool is_engine = GENERATE(false, true);
  const std::string id = is_engine ? cluster.submit(engine, {kEndless, "fault_tolerance.max_restarts=0"})
                                   : cluster.submit(program, {"fault_tolerance.max_restarts=1"});
  for (int attempt = 0; attempt < 3; ++attempt) {
    const std::string node = cluster.running(id, attempt)["ranks"][0]["node"];
    CHECK(node == (attempt % 2 == 0 ? "a" : "b"));
    const int64_t before = engine.last_step();
    if (is_engine) eventually("a step", [&] { return engine.last_step() > before; });
    if (!is_engine) program.line_in(fmt::format("up{}", attempt));
    cluster.call({"undrain", node == "a" ? "b" : "a"});
    cluster.call({"drain", node});
  }
  CHECK(cluster.running(id, 3)["failures"].empty());
  cluster.start_coordinator();
  CHECK(cluster.query({"nodes"})[0]["state"] == "draining");
  CHECK_THAT(cluster.call({"drain", "c"}).err, has("no node 'c'"));
  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["failures"].empty());
  CHECK(engine.lines().size() == engine.metrics().size());
}

TEST_CASE("time_limit saves and stops") {
  const JobFolder job;
  const Result result = job.try_run({kEndless, "time_limit=2s"});
  CHECK(result.code == 1);
  CHECK_THAT(result.err, has(fmt::format("its time_limit was up; saved at step {}", job.last_step())));
}

TEST_CASE("an elastic program shrinks with a lost node, waits below its minimum, and grows") {
  TestCluster cluster({"--heartbeat-interval", "100ms", "--heartbeat-timeout", "2s"});
  for (const char* name : {"a", "b", "c"}) cluster.start_worker(name, 1);
  const ScriptJob job("echo $WORLD_SIZE > size$TL_ATTEMPT.$RANK; exec sleep 1000");
  const std::string id =
      cluster.submit(job, {"resources.world_size={min: 2, max: 3}", "fault_tolerance.max_restarts=1"});
  CHECK(job.line_in("size0.0") == "3");
  cluster.worker("a").signal(SIGKILL);
  CHECK(job.line_in("size1.0") == "2");
  cluster.call({"drain", "b"});
  eventually("a wait", [&] {
    return text_of(cluster.status(id)["reason"]).find("needs 2 CPU slots") != std::string::npos;
  });
  cluster.call({"undrain", "b"});
  CHECK(cluster.running(id, 2)["world_size"] == 2);
  cluster.start_worker("d", 1);
  CHECK(job.line_in("size3.2") == "3");
  CHECK(cluster.status(id)["restarts"] == 1);
}

}  // namespace tlcoord::test
