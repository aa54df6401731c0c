// What earlier releases stored must keep opening. tests/fixtures/README.md says how each fixture was made.

#include "common/rpc/access_file.h"
#include "tests/support/catch.h"
#include "tests/support/web.h"

namespace tlcoord::test {

TEST_CASE("a checkpoint of each version resumes on its curve") {
  const int version = GENERATE(1, 2, 3);
  const fs::path fixture = source_path(fmt::format("tests/fixtures/checkpoint-v{}", version));
  const Scratch scratch;
  const fs::path folder = scratch.copy(fixture, "job");
  const Result result =
      tlcoord({"run", folder / "job.yaml", "--set", version == 1 ? "parallel={}" : "parallel.dp=2"});
  REQUIRE(result.code == 0);
  CHECK_THAT(result.err, has("resuming from the checkpoint of step 3"));
  check_same_curve(json_lines(folder / "out/metrics.jsonl"), json_lines(fixture / "later-steps.jsonl"), 1e-5);
}

TEST_CASE("a version 1 record tells which run a folder without checkpoints holds") {
  const Scratch scratch;
  const fs::path folder = scratch.copy(source_path("tests/fixtures/checkpoint-v1"), "job");
  fs::remove_all(folder / "out");
  scratch.copy(source_path("tests/fixtures/run-v1"), "job/out");
  CHECK_THAT(tlcoord({"run", folder / "job.yaml", "--set", "train.optimizer.lr=0.5"}).err,
             has("lr 0.03, not 0.5"));
  CHECK(tlcoord({"run", folder / "job.yaml", "--set", "parallel={}"}).code == 0);
}

TEST_CASE("version 1 state and credentials open whole") {
  const fs::path fixture = source_path("tests/fixtures/state-v1");
  TestCluster cluster({}, fixture / "state");
  Access old_client = read_access_file(fixture / "state/client.yaml");
  old_client.address = read_access_file(cluster / "state/client.yaml").address;
  write_access_file(cluster / "state/client.yaml", old_client);

  // Later releases may add fields, and reword why a job waits.
  Json jobs = cluster.query({"jobs"}).flatten();
  const Json expected = json_in(fixture / "jobs.json").flatten();
  for (const auto& [pointer, value] : expected.items()) {
    INFO(pointer);
    if (pointer != "/2/reason") CHECK(jobs[pointer] == value);
  }
  CHECK(cluster.query({"nodes"})[0]["name"] == "old");
  CHECK_THAT(cluster.call({"logs", "job-1"}).out, has("exported"));
  cluster.start_worker("new", 1);
  CHECK(cluster.submit(JobFolder(), {"resources.nodes=absent"}, {"--wait-for-workers"}) == "job-4");
}

TEST_CASE("version 2 state opens whole, and only client.yaml's token becomes an administrator's") {
  const fs::path fixture = source_path("tests/fixtures/state-v2");
  TestCluster cluster({"--retention", "3650d"}, fixture / "state");
  Json jobs = cluster.query({"jobs"}).flatten();
  const Json expected = json_in(fixture / "jobs.json").flatten();
  for (const auto& [pointer, value] : expected.items()) {
    INFO(pointer);
    // The latest report of a rank that runs is not stored.
    if (pointer != "/2/reason" && !pointer.starts_with("/1/ranks/0/")) CHECK(jobs[pointer] == value);
  }
  CHECK(jobs["/0/started_at"] <= jobs["/0/ended_at"]);
  CHECK_THAT(cluster.query({"nodes"})[0]["reason"].dump(), has("set aside") && has("job-2"));

  Access research = read_access_file(fixture / "research.yaml");
  research.address = read_access_file(cluster / "state/client.yaml").address;
  write_access_file(cluster / "research.yaml", research);
  CHECK_THAT(tlcoord({"logs", "job-1", "--tail", "1", "--config", cluster / "research.yaml"}).out,
             has("done"));
  CHECK(tlcoord({"cancel", "job-2", "--config", cluster / "research.yaml"}).code == 3);
  CHECK(cluster.call({"cancel", "job-3"}).code == 0);
}

TEST_CASE("version 2 credentials keep their tokens' roles") {
  const fs::path fixture = source_path("tests/fixtures/credentials-v2");
  TestCluster cluster({}, fixture);
  Access viewer = read_access_file(fixture / "viewer.yaml");
  viewer.address = read_access_file(cluster / "state/client.yaml").address;
  write_access_file(cluster / "state/client.yaml", viewer);
  CHECK(cluster.call({"nodes"}).code == 0);
  CHECK(cluster.call({"drain", "any"}).code == 3);
}

TEST_CASE("curves of every version open whole") {
  const fs::path fixture =
      source_path(fmt::format("tests/fixtures/history-v{}/history.json", GENERATE(1, 2, 3)));
  TestCluster cluster(kWithHttp, source_path("tests/fixtures/state-v1/state"));
  fs::copy(fixture, cluster / "state/logs/job-1");
  const Json shown = Site(cluster.coordinator()).view("job-1")["history"];
  Json stored = json_in(fixture);
  stored.erase("version");
  for (const auto& [key, value] : stored.items()) CHECK(shown.at(key) == value);
}

TEST_CASE("formats from a later release are refused and left as they are") {
  const Scratch scratch;
  const fs::path state = scratch.copy(source_path("tests/fixtures/state-v1/state"), "state");
  constexpr int64_t kUserVersionLastByte = 63;
  File(state / "state.db", O_WRONLY).write_at(kUserVersionLastByte, "\x07");
  const std::string before = contents(state / "state.db");
  const Result result = tlcoord({"serve", "--state-dir", state, "--listen", "127.0.0.1:0"});
  CHECK(result.code == 2);
  CHECK_THAT(result.err, has("format version 7"));
  CHECK((contents(state / "state.db") == before));
  CHECK_THAT(tlcoord({"jobs", "--config", scratch.write("client.yaml", "version: 2\nnovelty: 1\n")}).err,
             has("upgrade tlcoord"));
}

}  // namespace tlcoord::test
