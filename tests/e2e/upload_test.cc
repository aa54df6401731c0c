// Code that travels with its job.

#include "tests/support/scripts.h"
#include "tests/support/web.h"

namespace tlcoord::test {
namespace {

void git(const Scratch& folder, const Words& words) {
  REQUIRE(run_tool(
              Words{"git", "-C", folder.path(), "-c", "user.name=test", "-c", "user.email=test@example.com"} +
              words)
              .code == 0);
}

}  // namespace

TEST_CASE("an upload has what git would track, is stored once, and download fetches what the job wrote") {
  TestCluster cluster;
  for (const char* name : {"a", "b"}) cluster.start_worker(name, 1);
  const ScriptJob job(
      R"(mkdir -p "$TL_OUTPUT"; echo $(find . -type f ! -name '.*' | sort) > "$TL_OUTPUT/seen"; ./tools/say > rank)",
      2);
  fs::permissions(job.write("tools/say", "#!/bin/sh\necho $RANK\n"), fs::perms::owner_all);
  job.write(".gitignore", "*.bin\r\n");
  job.write("weights.bin", "ignored");
  job.write("runs/job/old", "an earlier result");
  if (GENERATE(false, true)) {
    git(job, {"init", "--quiet"});
    git(job, {"add", "tools"});
  }
  const std::string id = cluster.submit(job, {"upload=true"});
  const Result again = cluster.call(job.command("submit", {"upload=true"}, {"--wait"}));
  CHECK_THAT(again.err, has("succeeded") && !has("uploaded"));
  CHECK(list_folder(cluster / "state/uploads").size() == 1);
  CHECK(!path_exists(job / "rank"));

  const Scratch laptop;
  REQUIRE(cluster.call({"download", id, "--to", laptop / "all"}).code == 0);
  CHECK(list_folder(laptop / "all") == Words{"rank", "rank.from-b", "runs"});
  CHECK(contents(laptop / "all/rank") + contents(laptop / "all/rank.from-b") == "0\n1\n");
  CHECK_THAT(contents(laptop / "all/runs/job/seen"),
             has("./job.json") && has("./tools/say") && !has("weights") && !has("old"));
  REQUIRE(cluster.call({"download", id, "runs/", "--to", laptop / "some"}).code == 0);
  CHECK(list_folder(laptop / "some") == Words{"runs"});
  for (const char* path : {"absent", "../state", "/etc"})
    CHECK(cluster.call({"download", id, path, "--to", laptop / "none"}).code == 2);
}

TEST_CASE("an uploaded job keeps its code in every attempt, and its files follow it to another node") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(
      "cat version >> history; head -c 3000000 /dev/urandom > large; cksum < large >> sums; echo ready; " +
      kIdle);
  job.write("version", "first\n");
  const std::string id = cluster.submit(job, {"upload=true", "fault_tolerance.max_restarts=1"});
  const auto await_attempt = [&](int attempt) {
    cluster.running(id, attempt);
    eventually("its files", [&] {
      return !cluster.call({"logs", id, "--attempt", std::to_string(attempt)}).out.empty();
    });
  };
  await_attempt(0);
  job.write("version", "edited\n");
  cluster.start_coordinator();
  cluster.start_worker("b", 1);
  cluster.call({"drain", "a"});
  await_attempt(1);
  cluster.worker("a").signal(SIGKILL);
  const Scratch laptop;
  REQUIRE(cluster.call({"download", id, "--to", laptop.path()}).code == 0);
  CHECK(contents(laptop / "history") == "first\nfirst\n");
  CHECK(fs::file_size(laptop / "large") == 3'000'000);
}

TEST_CASE("a move reproduces the job's folder, and overwrites nothing that was left behind") {
  TestCluster cluster(kQuickHeartbeats);
  cluster.start_worker("a", 1);
  const ScriptJob job(R"(
if test $TL_ATTEMPT = 0; then
  cp -p config copy; mv config renamed; rm -r tools; echo > tools; mkdir empty; echo > key; chmod 600 key
fi
echo $TL_ATTEMPT >> history; echo $(ls) $(stat -c %a key); )" +
                      kIdle);
  for (const char* name : {"config", "tools/old"}) job.write(name, "");
  const std::string id = cluster.submit(job, {"upload=true", "fault_tolerance.max_restarts=3"});
  const auto listing = [&](int attempt) {
    cluster.running(id, attempt);
    const Words logs = {"logs", id, "--attempt", std::to_string(attempt)};
    eventually("its listing", [&] { return cluster.call(logs).out.find("history") != std::string::npos; });
    return cluster.call(logs).out;
  };
  const std::string expected = "] copy empty history job.json key renamed tools 600\n";
  CHECK_THAT(listing(0), has(expected));
  cluster.start_worker("b", 1);
  cluster.worker("a").signal(SIGTERM);  // it stays until its files have been fetched
  CHECK_THAT(listing(1), has(expected));

  // The job starts afresh when its node is lost, and later returns there.
  cluster.worker("a").wait();
  cluster.start_worker("a", 1);
  cluster.worker("b").signal(SIGKILL);
  CHECK_THAT(listing(2), has("config history job.json tools"));
  cluster.start_worker("b", 1);
  cluster.call({"drain", "a"});
  listing(3);
  const Scratch laptop;
  REQUIRE(cluster.call({"download", id, "--to", laptop.path()}).code == 0);
  CHECK(contents(laptop / "history") + contents(laptop / "history.from-b") == "2\n3\n0\n1\n");
  CHECK(path_exists(laptop / "copy"));
}

TEST_CASE("an uploaded job's folder goes when the job is forgotten") {
  TestCluster cluster({"--retention", "1s"});
  cluster.start_worker("a", 2);
  const ScriptJob brief("true");
  const ScriptJob lasting(kIdle);
  cluster.submit(brief, {"upload=true"}, {"--wait"});
  cluster.running(cluster.submit(lasting, {"upload=true"}));
  eventually("the clean-up", [&] { return list_folder(cluster / "a/work").size() == 1; });
  CHECK_THAT(list_folder(cluster / "a/work")[0], has("job-2"));
}

TEST_CASE("an upload past the limit is refused, naming the largest parts", "[light]") {
  const TestCluster cluster;
  const ScriptJob job("true");
  fs::resize_file(job.write("data/corpus", ""), 300 << 20);
  const Result result = cluster.call(job.command("submit", {"upload=true"}));
  CHECK(result.code == 2);
  CHECK_THAT(result.err, has("data (300.0 MiB, 1 file)") && has(".gitignore"));
  CHECK_THAT(cluster.call(JobFolder().command("submit", {"upload=true"})).err, has("upload"));
}

TEST_CASE("launch --upload runs a script from a folder that the nodes do not use") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const PythonJob job("import os\nprint(os.getcwd(), __file__)\n");
  const fs::path before = fs::current_path();
  fs::current_path(job.path());
  const Result result =
      tlcoord({"launch", "--upload", "--config", cluster / "state/client.yaml", job / "train.py"},
              {{"PYTHON_EXEC", kPython}});
  fs::current_path(before);
  CHECK_THAT(result.out, has((cluster / "a/work").string()) && !has(job.path().string()));
}

TEST_CASE("without upload, status has the commit, and says when the code changes between attempts") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(kIdle);
  job.write("model.py", "first");
  git(job, {"init", "--quiet"});
  git(job, {"add", "."});
  git(job, {"commit", "--quiet", "--message", "first"});
  const std::string id = cluster.submit(job, {"fault_tolerance.max_restarts=1"});
  eventually("the commit", [&] { return cluster.status(id)["commit"].is_string(); });
  const Json status = cluster.status(id);
  CHECK(status["commit"] == trim(run_tool({"git", "-C", job.path(), "rev-parse", "HEAD"}).out));
  CHECK((status["has_local_changes"] == false && status["code_changed"] == false));
  job.write("model.py", "edited");
  kill(status["ranks"][0]["pid"], SIGKILL);
  eventually("the change", [&] { return cluster.status(id)["code_changed"] == true; });
  CHECK_THAT(cluster.call({"status", id}).out,
             has("with local changes; the code has changed") && has("sh -c 'while") && !has("DP"));
}

}  // namespace tlcoord::test
