// What each token may do, and what keeps users apart.
#include <unistd.h>

#include "common/rpc/access_file.h"
#include "tests/support/scripts.h"
#include "tests/support/web.h"

namespace tlcoord::test {
namespace {

Result call_as(const fs::path& config, Words words) {
  words.insert(words.begin() + 1, {"--config", config});
  return tlcoord(words);
}

}  // namespace

TEST_CASE("each role opens the calls of its row in the table, and no others") {
  TestCluster cluster(kWithHttp);
  cluster.start_worker("a", 8);
  cluster.start_worker("gone", 1).signal(SIGTERM);
  cluster.worker("gone").wait();
  const std::map<char, fs::path> tokens = {{'a', cluster.create_token("admin", {"--role", "admin"})},
                                           {'o', cluster.create_token("owner")},
                                           {'c', cluster.create_token("client2")},
                                           {'r', cluster.create_token("reader", {"--role", "read-only"})},
                                           {'w', cluster / "state/worker.yaml"}};
  const ScriptJob job("trap : USR1; echo secret; " + kIdle);
  const ScriptJob brief("true");
  REQUIRE(call_as(tokens.at('o'), brief.command("submit", {}, {"--wait"})).code == 0);
  REQUIRE(call_as(tokens.at('o'), job.command("submit", {"upload=true"})).code == 0);
  cluster.running("job-2");

  // Administrator, the job's owner, another client, read-only, worker.
  const std::vector<std::pair<Words, std::string>> table = {
      {{"nodes"}, "aocr"},
      {{"jobs"}, "aocr"},
      {{"status", "job-2"}, "aocr"},
      {{"wait", "job-1"}, "aocr"},
      {{"logs", "job-2"}, "aor"},
      {brief.command("submit", {}), "aoc"},
      {brief.command("submit", {"upload=true"}), "aoc"},
      {{"stacks", "job-2"}, "ao"},
      {{"signal", "job-2", "USR1"}, "ao"},
      {{"exec", "job-2", "--", "true"}, "ao"},
      {{"download", "job-2", "--to", cluster / "files"}, "ao"},
      {{"cancel", "job-1"}, "ao"},
      {{"check", "a"}, "a"},
      {{"drain", "gone"}, "a"},
      {{"undrain", "gone"}, "a"},
      {{"remove", "gone"}, "a"}};
  for (const auto& [words, allowed] : table) {
    for (const auto& [role, config] : tokens) {
      const Result result = call_as(config, words);
      INFO(role << " calls " << words[0] << ": " << result.err);
      CHECK(result.code == (allowed.find(role) != std::string::npos ? 0 : 3));
    }
  }

  const Site site(cluster.coordinator());
  for (const auto& [role, config] : tokens) {
    const auto get = [&, secret = read_access_file(config).token](const std::string& path) {
      return site.get_with(path, {{"Authorization", "Bearer " + secret}}).status;
    };
    for (const char* path :
         {"/api/log?job=job-2&attempt=0&rank=0", "/api/job?job=job-2", "/api/run?job=job-2"})
      CHECK(get(path) == (role == 'w' ? 401 : role == 'c' ? 403 : 200));
  }
  CHECK(site.metric(R"(tlcoord_owner_cpu_slot_seconds_total{owner="owner"})") > 0);
  Process session("tlcoord",
                  {"exec", "job-2", "--config", tokens.at('o'), "--", "sh", "-c", "echo in; sleep 1000"});
  eventually("the session", [&] { return !session.out().empty(); });
  tlcoord({"token", "revoke", "owner", "--state-dir", cluster / "state"});
  CHECK_THAT(session.wait().err, has("token was revoked"));
  CHECK(call_as(tokens.at('a'), {"cancel", "job-2"}).code == 0);
  CHECK(cluster.finish("job-2")["cancelled_by"] == "admin");
}

TEST_CASE("another client's status has neither the command line nor the log of a failure") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const std::string id = cluster.submit(ScriptJob("echo key-1234 >&2; exit 1"), {"workdir=/"});
  CHECK_THAT(cluster.finish(id).dump(), has("key-1234"));
  const fs::path other = cluster.create_token("other");
  for (const Words& words :
       {Words{"status", id}, {"status", id, "--json"}, {"jobs", "--json"}, {"wait", id}}) {
    const Result result = call_as(other, words);
    CHECK_THAT(result.out + result.err, has("exited with code 1") && !has("key-1234"));
  }
}

TEST_CASE("a token's limits are kept, listed and changed") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const auto token = [&](const Words& words) {
    return tlcoord(Words{"token", "--state-dir", cluster / "state"} + words);
  };
  const fs::path limited = cluster.create_token("limited", {"--max-priority", "1", "--max-gpus", "4"});
  const ScriptJob job("true");
  CHECK_THAT(call_as(limited, job.command("submit", {"priority=2"})).err, has("allows at most 1"));
  CHECK(token({"set", "limited", "--max-priority", "none"}).code == 0);
  CHECK(call_as(limited, job.command("submit", {"priority=2"})).code == 0);
  CHECK_THAT(token({"list"}).out, has("limited  client  -     4         -"));
  CHECK_THAT(token({"create", "x", "--user", "root"}).err, has("cannot be root"));
  CHECK_THAT(token({"create", "x", "--role", "worker", "--max-gpus", "1"}).err, has("submits no jobs"));
}

TEST_CASE("two Unix users cannot reach each other's jobs") {
  if (geteuid() != 0) return skip("changing users needs root");
  TestCluster cluster;
  fs::permissions(cluster.path(), fs::perms::others_exec, fs::perm_options::add);
  cluster.start_worker("a", 2, {}, {{"TMPDIR", "/tmp"}});
  const fs::path first = cluster.create_token("first", {"--user", "daemon"});
  const fs::path second = cluster.create_token("second", {"--user", "nobody"});
  const ScriptJob job("echo private > result; " + kIdle);
  for (const fs::path& config : {first, second})
    REQUIRE(call_as(config, job.command("submit", {"upload=true", "env.API_KEY=secret"})).code == 0);
  const std::string victim = cluster.running("job-1")["ranks"][0]["pid"].dump();
  cluster.running("job-2");
  const auto shell = [&](const fs::path& config, const std::string& id, const std::string& script) {
    return call_as(config, {"exec", id, "--", "sh", "-c", script});
  };

  const Account account = find_account("daemon");
  CHECK(shell(first, "job-1", "echo $(id -un) $(id -G) $HOME").out ==
        fmt::format("daemon {} {}\n", account.group, account.home));
  const std::string folder(trim(shell(first, "job-1", "pwd").out));
  for (const std::string& script : {"grep -q API_KEY /proc/" + victim + "/environ", "kill -0 " + victim,
                                    "cat " + folder + "/job.json", "touch " + folder + "/planted"}) {
    INFO(script);
    CHECK(shell(first, "job-1", script).code == 0);
    CHECK(shell(second, "job-2", script).code != 0);
  }
  CHECK(shell(second, "job-2", "cat " + (cluster / "state/worker.yaml").string()).code != 0);

  const fs::path missing = cluster.create_token("missing", {"--user", "no-such-user"});
  cluster.call({"cancel", "job-1", "job-2"});
  CHECK_THAT(call_as(missing, job.command("submit", {}, {"--wait"})).err, has("no user 'no-such-user'"));
}

TEST_CASE("resources.memory ends a rank that passes it, and counts shared pages once") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const PythonJob job(R"(
import os, time
held = bytearray(b"x") * (100 << 20)
for _ in range(3):
    if os.fork() == 0:
        time.sleep(1000)
while not os.path.exists("grow"):
    time.sleep(0.5)
    open("rounds", "a").write("x")
more = bytearray(b"x") * (200 << 20)
time.sleep(1000)
)");
  const std::string id = cluster.submit(job, {"resources.memory=200MiB"});
  eventually("some measurements",
             [&] { return path_exists(job / "rounds") && contents(job / "rounds").size() >= 2; });
  CHECK(cluster.status(id)["state"] == "running");
  CHECK_THAT(
      cluster
          .call({"exec", id, "--", kPython, "-c", "import time; held = b'x' * (300 << 20); time.sleep(1000)"})
          .err,
      has("resources.memory"));
  job.write("grow", "");
  CHECK_THAT(text_of(cluster.finish(id)["reason"]), has("more than resources.memory, 200.0 MiB"));
  const JobFolder engine;
  CHECK(cluster.finish(cluster.submit(engine, {"resources.memory=40MiB"}))["state"] == "succeeded");
}

}  // namespace tlcoord::test
