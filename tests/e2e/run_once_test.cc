// A user's program starts at most once unless its owner allows more, and all of its output arrives.

#include <csignal>

#include "tests/support/scripts.h"
#include "tests/support/storage.h"

namespace tlcoord::test {
namespace {

const std::string kRunsUntilTold = "echo start >> starts; until test -e go; do sleep 0.02; done";

}  // namespace

TEST_CASE("a program that fails runs once, unless it asks for restarts") {
  const ScriptJob job("echo start >> starts; exit 1");
  CHECK_THAT(job.try_run().err, has("max_restarts is 0"));
  CHECK(contents(job / "starts") == "start\n");
  CHECK(job.try_run({"fault_tolerance.max_restarts=1"}).code == 1);
  CHECK(contents(job / "starts") == "start\nstart\nstart\n");
  CHECK_THAT(job.try_run({}, {"--fresh"}).err, has("--fresh is for jobs that train"));
}

TEST_CASE("a drain, and a worker's restart for an upgrade, let a program finish") {
  const bool drains = GENERATE(true, false);
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(kRunsUntilTold);
  const std::string id = cluster.submit(job, {});
  job.line_in("starts");
  cluster.start_worker("b", 1);
  if (drains) CHECK_THAT(cluster.call({"drain", "a"}).out, has("finish first"));
  if (!drains) cluster.worker("a").signal(SIGUSR1);
  eventually("a draining node", [&] { return cluster.query({"nodes"})[0]["state"] == "draining"; });
  CHECK(cluster.finish(cluster.submit(ScriptJob("true"), {"workdir=/"}))["ranks"][0]["node"] == "b");
  CHECK(cluster.status(id)["state"] == "running");
  job.write("go", "");
  CHECK(cluster.finish(id)["state"] == "succeeded");
  CHECK(contents(job / "starts") == "start\n");
  if (!drains) CHECK(cluster.worker("a").wait().code == 75);
}

TEST_CASE("a forced stop fails a program that may not restart") {
  const std::string how = GENERATE("drain", "stop", "kill");
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(kRunsUntilTold);
  const std::string id = cluster.submit(job, {});
  job.line_in("starts");
  cluster.start_worker("b", 1);
  if (how == "drain") cluster.call({"drain", "a", "--now"});
  if (how == "stop") cluster.worker("a").signal(SIGTERM);
  if (how == "kill") cluster.start_worker("a", 1);
  const Json last = cluster.finish(id);
  CHECK(last["state"] == "failed");
  CHECK_THAT(text_of(last["reason"]), has("max_restarts is 0"));
  CHECK(contents(job / "starts") == "start\n");
}

TEST_CASE("two launches with one port and other environments are not merged") {
  const Words rendezvous = GENERATE(Words{"--master-port", "29500"}, Words{"--rdzv-endpoint", "head:29400"});
  TestCluster cluster;
  for (const char* name : {"a", "b"}) cluster.start_worker(name, 1);
  const ScriptJob files("");
  Words words = cluster.with_config({"launch", "--nnodes", "2", rendezvous[0], rendezvous[1], "--no-python"});
  words.insert(words.end(), {"sh", "-c", "cd " + files.path().string() + "; " + kRunsUntilTold});
  Process first("tlcoord", words, {{"LR", "0.1"}});
  files.line_in("starts");
  const Result second = tlcoord(words, {{"LR", "0.2"}});
  CHECK(second.code == 2);
  CHECK_THAT(second.err, has("other environment variables"));
  files.write("go", "");
  CHECK(first.wait().code == 0);
}

TEST_CASE("a result after 60 MB of output arrives") {
  const Result result = tlcoord({"launch", "--nproc-per-node", "4", "--no-python", "sh", "-c",
                                 "yes " + std::string(99, 'x') + " | head -c 15000000; echo result $RANK"});
  REQUIRE(result.code == 0);
  CHECK(result.out.size() == 4 * (15'000'000 + 9));
  for (int rank = 0; rank < 4; ++rank)
    CHECK(result.out.find(fmt::format("result {}\n", rank)) != std::string::npos);
}

TEST_CASE("output that a worker's full disk loses is reported") {
  if (!enter_private_mounts()) return;
  TestCluster cluster;
  const SmallDisk disk(cluster / "a", 1);
  cluster.start_worker("a", 1);
  const ScriptJob job(kRunsUntilTold + "; echo lost; until test -e room; do sleep 0.02; done; echo kept");
  const std::string id = cluster.submit(job, {});
  job.line_in("starts");
  disk.fill();
  job.write("go", "");
  eventually("a notice", [&] {
    return cluster.call({"status", id}).out.find("output is lost") != std::string::npos;
  });
  fs::remove(cluster / "a/ballast");
  job.write("room", "");
  cluster.finish(id);
  CHECK_THAT(cluster.call({"logs", id}).out,
             has("5 bytes of output are missing here: No space") && has("kept"));
}

TEST_CASE("a loss of NaN in the progress file is shown with its step") {
  const ScriptJob job(R"(echo '{"note": "NaN \" Infinity", "step": 7, "loss": NaN}' >> "$TL_PROGRESS_FILE")");
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const std::string id = cluster.submit(job, {});
  const Json last = cluster.finish(id);
  CHECK(last["step"] == 7);
  CHECK(last["loss_is_finite"] == false);
  CHECK_THAT(cluster.call({"status", id}).out, has("nan"));
}

}  // namespace tlcoord::test
