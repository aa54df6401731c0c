#include <fstream>

#include "common/base/text.h"
#include "common/rpc/access_file.h"
#include "tests/support/catch.h"
#include "tests/support/programs.h"

namespace tlcoord::test {
namespace {

void check_refusal(const Result& result, int code, const std::string& message) {
  CHECK(result.code == code);
  CHECK_THAT(result.err, has(message));
  CHECK(std::count(result.err.begin(), result.err.end(), '\n') == 1);
}

}  // namespace

TEST_CASE("a job goes from submit to its logs and statistics") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  cluster.start_worker("b", 3, {"--advertise", "127.0.0.2"});
  const Json nodes = cluster.query({"nodes"});
  CHECK(Json{nodes[1]["name"], nodes[1]["state"], nodes[1]["address"], nodes[1]["cpu_slots"]} ==
        Json{"b", "ready", "127.0.0.2", 3});

  const JobFolder job;
  const Words settings = layout(2, 2, 1, {"name=first try", "communication.bucket_size=16KiB"});
  const Result submitted = cluster.call(job.command("submit", settings, {"--wait"}));
  REQUIRE(submitted.code == 0);
  CHECK(submitted.out == "job-1\n");
  CHECK_THAT(submitted.err, has("step 10/10") && has("asks for dropout") && !has("\r"));

  const Json status = cluster.status("first try");
  CHECK(cluster.query({"jobs"}) == Json::array({status}));
  CHECK(Json{status["id"], status["state"], status["step"], status["world_size"]} ==
        Json{"job-1", "succeeded", 10, 4});
  CHECK(status["ranks"][0]["node"] == status["ranks"][1]["node"]);  // a tensor group stays on one node
  CHECK(Json{status["ranks"][2]["dp"], status["ranks"][2]["tp"], status["ranks"][2]["state"]} ==
        Json{1, 0, "succeeded"});

  // In each of 10 steps on 4 ranks: the buckets; 4 sums in each of 5 layers, 1 for the embedding, 2 for the
  // head; the totals.
  const int64_t gradient_bytes =
      Json::parse(tlcoord(job.command("plan", settings, {"--json"})).out)["ranks"][0]["memory"]["gradients"];
  const int64_t buckets = (gradient_bytes + 16383) / 16384;
  const Json& stats = status["stats"];
  CHECK(stats["gradient_syncs"] == 40 * buckets);
  CHECK(stats["communications"] == 40 * (buckets + 23 + 1));
  CHECK(stats["bytes_communicated"] == 40 * (gradient_bytes + 22 * 60 * 16 * 4 + 60 * 3 * 4 + 8 * 8));
  CHECK(stats["mean_communication_ms"] > 0);

  CHECK_THAT(cluster.call({"logs", "job-1"}).out, has("[rank 3] ") && has("exported"));
  CHECK_THAT(cluster.call({"logs", "job-1", "--rank", "3"}).out,
             has("rank 3 (dp 1, tp 1, pp 0)") && !has("[rank 0]"));
  CHECK_THAT(cluster.call({"status", "job-1"}).out, has("succeeded") && has("dp 2 × tp 2 × pp 1"));
  CHECK_THAT(cluster.call({"cancel", "job-1"}).out, has("had already succeeded"));
  check_refusal(cluster.call({"logs", "job-1", "--rank", "4"}), 2, "no rank 4");
  check_refusal(cluster.call({"status", "job-2"}), 2, "there is no job 'job-2'");
}

TEST_CASE("a job too big for the workers is refused, or waits if told to") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  const Result refused = cluster.call(job.command("submit", layout(2, 1, 2)));
  check_refusal(refused, 2, "needs 4 CPU slots (4 ranks of 1 thread), but the workers have 2");
  CHECK_THAT(refused.err, has("dp 1 × tp 1 × pp 2"));
  check_refusal(cluster.call(job.command("submit", layout(1, 1, 6), {"--wait-for-workers"})), 2,
                "pp 6 needs a layer for each stage");
  CHECK(cluster.query({"jobs"}).empty());

  const std::string id = cluster.submit(job, layout(2, 1, 2), {"--wait-for-workers"});
  CHECK(cluster.status(id)["state"] == "queued");
  Process follower("tlcoord", cluster.with_config({"logs", id, "--follow"}));
  cluster.start_worker("b", 2);
  CHECK(cluster.finish(id)["state"] == "succeeded");
  CHECK_THAT(follower.wait().out, has("exported"));
}

TEST_CASE("a job queues behind another, and its ranks get its environment and no secrets") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const JobFolder first;
  const JobFolder second;
  const std::string running = cluster.submit(first, {kEndless, "env.GREETING=010 # not a comment"});
  const pid_t rank = cluster.running(running)["ranks"][0]["pid"];
  std::string environment;
  std::getline(std::ifstream(fmt::format("/proc/{}/environ", rank)), environment, '\x01');
  CHECK_THAT(environment, has("GREETING=010 # not a comment") &&
                              !has(read_access_file(cluster / "state/worker.yaml").token));

  check_refusal(cluster.call(first.command("submit", {})), 2, "is in use by job-1");
  const std::string queued = cluster.submit(second, {});
  CHECK_THAT(cluster.status(queued)["reason"].get<std::string>(), has("waiting for slots"));
  cluster.call({"cancel", running});
  CHECK(cluster.finish(queued)["state"] == "succeeded");
  CHECK(cluster.status(running)["state"] == "cancelled");
}

TEST_CASE("a worker reads config.json when the client cannot") {
  TestCluster cluster;
  cluster.start_worker("a", 3);
  cluster.copy(golden("tied"), "a/only-there");
  const JobFolder job;
  const std::string path = "model.path=/proc/self/cwd/only-there";
  check_refusal(cluster.call(job.command("submit", layout(1, 3, 1, {path}))), 2,
                "tp 3 does not divide the model's 4 attention heads");
  check_refusal(cluster.call(job.command("submit", {"model.path=/nowhere/at/all"})), 2,
                "/nowhere/at/all is not a folder");
  REQUIRE(cluster.finish(cluster.submit(job, {path}))["state"] == "succeeded");
  check_same_curve(job.metrics(), golden_metrics("base"), 1e-5);
}

TEST_CASE("every connection needs the cluster's authority and its own token") {
  TestCluster cluster;
  const TestCluster other;
  for (const char* name : {"client.yaml", "worker.yaml", "credentials.json", "state.db"}) {
    CHECK(fs::status(cluster / "state" / name).permissions() ==
          (fs::perms::owner_read | fs::perms::owner_write));
  }
  const auto as_worker = [&](const fs::path& config) {
    return Process("tlworker", {"--config", config, "--state-dir", cluster / "w"}).wait();
  };
  check_refusal(tlcoord({"jobs", "--config", cluster / "state/worker.yaml"}), 3, "refused the token");
  const Result wrong_token = as_worker(cluster / "state/client.yaml");
  CHECK(wrong_token.code == 3);
  CHECK_THAT(wrong_token.err, has("needs a current worker token"));

  Access foreign = read_access_file(cluster / "state/client.yaml");
  foreign.ca = read_access_file(other / "state/client.yaml").ca;
  write_access_file(cluster / "foreign.yaml", foreign);
  check_refusal(tlcoord({"jobs", "--config", cluster / "foreign.yaml"}), 3, "has no certificate from the ca");
  CHECK(as_worker(cluster / "foreign.yaml").code == 3);
  CHECK(cluster.query({"nodes"}).empty());

  check_refusal(tlcoord({"jobs", "--config",
                         cluster.write("cut.yaml", contents(cluster / "state/client.yaml").substr(0, 300))}),
                2, "cut.yaml:4: ca is not");
  cluster.coordinator().signal(SIGTERM);
  CHECK(cluster.coordinator().wait().code == 0);
  check_refusal(cluster.call({"jobs"}), 3, "cannot reach the coordinator");
}

TEST_CASE("the client's config comes from the flag, the variable or the user's folder", "[light]") {
  const TestCluster cluster;
  const std::string config = cluster / "state/client.yaml";
  CHECK(tlcoord({"--config", config, "jobs"}, {{"TLCOORD_CONFIG", "/missing"}}).code == 0);
  CHECK(tlcoord({"jobs"}, {{"TLCOORD_CONFIG", config}}).code == 0);
  cluster.write("home/tlcoord/client.yaml", contents(config));
  CHECK(tlcoord({"jobs"}, {{"XDG_CONFIG_HOME", cluster / "home"}}).code == 0);
  check_refusal(tlcoord({"jobs"}, {{"XDG_CONFIG_HOME", cluster / "home"}, {"TLCOORD_CONFIG", "/missing"}}), 2,
                "cannot read /missing");
}

TEST_CASE("a second daemon on the same folder, port or name is refused") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const std::string address = read_access_file(cluster / "state/client.yaml").address.to_string();
  check_refusal(tlcoord({"serve", "--state-dir", cluster / "state", "--listen", "127.0.0.1:0"}), 2,
                "another coordinator is using");
  check_refusal(tlcoord({"serve", "--state-dir", cluster / "second", "--listen", address}), 2,
                "Address already in use");
  const auto worker = [&](const std::string& folder) {
    return Process("tlworker", {"--config", cluster / "state/worker.yaml", "--state-dir", cluster / folder,
                                "--name", "a"})
        .wait();
  };
  check_refusal(worker("a/state"), 2, "another worker is using");
  const Result twin = worker("twin");
  CHECK(twin.code == 2);
  CHECK_THAT(twin.err, has("a worker named a is already connected"));
}

TEST_CASE("plan needs no cluster", "[light]") {
  const JobFolder job;
  const Words settings = layout(2, 2, 2, {"train.micro_batch_size=2"});
  const Json plan = Json::parse(tlcoord(job.command("plan", settings, {"--json"})).out);
  CHECK(plan["groups"] == Json::parse(
                              R"({"cp": [[0],[1],[2],[3],[4],[5],[6],[7]],
              "ep": [[0],[1],[2],[3],[4],[5],[6],[7]],
              "dp": [[0,4],[1,5],[2,6],[3,7]], "tp": [[0,1],[2,3],[4,5],[6,7]], "pp": [[0,2],[1,3],[4,6],[5,7]]})"));
  CHECK(plan["ranks"][6]["layers"] == Json{3, 4});
  CHECK_THAT(plan["bubble_fraction"].get<double>(), near(0.25, 1e-12));
  CHECK(!path_exists(job.output()));
}

TEST_CASE("bad commands and flags get one line and status 2") {
  const JobFolder job;
  check_refusal(tlcoord({"sumbit"}), 2, "did you mean 'submit'?");
  check_refusal(tlcoord({"init", "--state-dir", job / "s"}), 2, "--address is required");
  check_refusal(tlcoord({"plan", job / "missing.yaml"}), 2, "missing.yaml: No such file");
  check_refusal(tlcoord({"serve", "--state-dir", job / "s", "--http", "7421"}), 2,
                "--http: '7421' is not HOST:PORT");
  check_refusal(tlcoord({"serve", "--state-dir", job / "s", "--heartbeat-timeout", "5"}), 2, "with its unit");
  check_refusal(job.try_run({}, {"--workers", "2"}), 2, "the job has 1 rank");
  check_refusal(job.try_run({"model.path=absent"}), 2, "absent is not a folder");
  check_refusal(Process("tlrank", {}).wait(), 2, "started by tlworker");
}

TEST_CASE("files that cannot work fail the job once, with one message") {
  const JobFolder job;
  const auto check_failure = [&](const Words& overrides, const std::string& message) {
    const Result result = job.try_run(overrides);
    CHECK(result.code == 1);
    CHECK_THAT(result.err, has(message) && !has("attempt 0 failed"));
    CHECK(job.lines().empty());
  };
  std::vector<uint16_t> tokens(100, 7);
  tokens[41] = 257;
  job.write("bad.uint16", bytes_of(tokens.data(), tokens.size()));
  check_failure(layout(2, 1, 2, {"data.train=bad.uint16"}), "bad.uint16: the token at offset 41 has id 257");
  check_failure({"data.train=none-*.txt"}, "no file matches");
  check_failure({"data.validation=" + job.write("short.txt", "abc").string()},
                "has 3 tokens, but one sample needs 13");
  check_failure({"output=job.json/out"}, "cannot create the folder");

  const fs::path model = job.copy(golden("tied"), "model");
  fs::resize_file(model / "model.safetensors", 60'000);
  check_failure({"model.path=model"}, "runs past the end of the file");
  fs::remove(model / "model.safetensors");
  check_failure({"model.path=model"}, "has no model.safetensors");
}

TEST_CASE("the quickstart example trains") {
  const Scratch scratch;
  const Result result = tlcoord({"run", source_path("examples/quickstart.yaml"), "--workers", "2", "--set",
                                 "train.steps=25", "--set", "output=" + scratch.path().string()});
  REQUIRE(result.code == 0);
  CHECK_THAT(result.out,
             has("dp 2 × tp 2 × pp 2") && has("step 25/25") && has("tokens/s") && has("validation loss 3."));
}

}  // namespace tlcoord::test
