// Sweeps, exec, the tail of a log, and the list of jobs.

#include <SQLiteCpp/SQLiteCpp.h>
#include "common/base/host.h"
#include "proto/state.proto.h"
#include "tests/support/scripts.h"
#include "tests/support/web.h"

namespace tlcoord::test {
namespace {

Result python(const TestCluster& cluster, const std::string& script, const Words& arguments = {}) {
  return run_tool(Words{kPython, "-B", "-c", script} + arguments,
                  {{"PYTHONPATH", python_folder()},
                   {"TLCOORD_CONFIG", cluster / "state/client.yaml"},
                   {"PATH", sibling_program("tlcoord").parent_path().string() + ":/usr/bin:/bin"}});
}

}  // namespace

TEST_CASE("a sweep makes a job and an output for each combination, or none if a value is bad") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const JobFolder job;
  CHECK(cluster.call(job.command("submit", {}, {"--sweep", "train.optimizer.lr=0.1,fast"})).code == 2);
  CHECK(cluster.query({"jobs"}).empty());
  const Result result = cluster.call(job.command("submit", {"train.steps=1"},
                                                 {"--sweep", "train.optimizer.lr=0.1,0.2", "--sweep",
                                                  "train.optimizer.betas=[0.9, 0.95],[0.8, 0.9]", "--wait"}));
  CHECK((result.code == 0 && result.out == "job-1\njob-2\njob-3\njob-4\n"));
  std::set<std::string> outputs;
  for (const Json& each : cluster.query({"jobs"})) outputs.insert(each["output"]);
  CHECK(outputs.size() == 4);
  const Json last = cluster.status("job-4");
  CHECK_THAT(text_of(last["name"]), has("job-lr=0.2-betas="));
  CHECK_THAT(contents(fs::path(text_of(last["output"])) / "job.yaml"), has("lr: 0.2") && has("[0.8,0.9]"));
}

TEST_CASE("exec runs in the rank's environment, with its input, streams and exit status") {
  TestCluster cluster;
  cluster.start_worker("a", 2);
  const ScriptJob job(kIdle, 2);
  const std::string id = cluster.submit(job, {"env.OWN=value"});
  cluster.running(id);
  const Result result = cluster.call({"exec", id, "--rank", "1", "--", "sh", "-c",
                                      R"(echo "$RANK $OWN $PWD $0"; echo oh >&2; exit 7)", "[a,b]"});
  CHECK(result.out == fmt::format("1 value {} [a,b]\n", job.path().string()));
  CHECK((result.err == "oh\n" && result.code == 7));
  CHECK_THAT(cluster.call({"exec", id, "--", "no-such-program"}).err, has("no program"));
  CHECK(cluster.call({"exec", id, "--rank", "2", "--", "true"}).code == 2);

  const Result piped = python(cluster, R"py(
import os, pty, subprocess, sys, termios
data = os.urandom(5 << 20)
command = ["tlcoord", "exec", sys.argv[1], "--"]
assert subprocess.run([*command, "cat"], input=data, capture_output=True).stdout == data
assert subprocess.run([*command, "true"], input=data).returncode == 0

ours, terminal = pty.openpty()
termios.tcsetwinsize(terminal, (31, 97))
before = termios.tcgetattr(terminal)
script = "trap 'exit 9' INT; stty size; while :; do sleep 0.02; done"
shell = subprocess.Popen([*command, "sh", "-c", script], stdin=terminal, stdout=terminal)
seen = b""
while b"31 97" not in seen:
    seen += os.read(ours, 100)
os.write(ours, b"\x03")
assert shell.wait() == 9 and termios.tcgetattr(terminal) == before
)py",
                              {id});
  INFO(piped.err);
  CHECK(piped.code == 0);

  // Nothing outlives the client, or the rank.
  for (const bool ends_job : {false, true}) {
    Process session("tlcoord", cluster.with_config({"exec", id, "--", "sh", "-c",
                                                    "setsid sleep 1000 & echo $! > child; wait"}));
    const pid_t child = job.pid_in("child");
    fs::remove(job / "child");
    if (ends_job) {
      cluster.call({"cancel", id});
    } else {
      session.signal(SIGKILL);
    }
    CHECK(session.wait().code != 0);
    eventually("the command's end", [&] { return !is_alive(child); });
  }
}

TEST_CASE("logs --tail gives the last lines, with when each was written") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job("seq 100000; date '+%F %T' > early; until test -e go; do sleep 0.02; done; echo late");
  const std::string id = cluster.submit(job, {});
  const std::string early = job.line_in("early");
  eventually("the lines", [&] {
    return cluster.call({"logs", id, "--tail", "1"}).out.ends_with("100000\n");
  });
  eventually("a later second", [&] {
    return trim(run_tool({"date", "+%F %T", "-d", "-1 second"}).out) > early;
  });
  job.write("go", "");
  cluster.finish(id);
  const Words lines = split(trim(cluster.call({"logs", id, "--tail", "3"}).out), '\n');
  REQUIRE(lines.size() == 3);
  CHECK((lines[0].ends_with(" [rank 0] 99999") && lines[2].ends_with(" [rank 0] late")));
  CHECK((lines[1].substr(0, early.size()) <= early && lines[2].substr(0, early.size()) > early));
  CHECK(cluster.call({"logs", id, "--tail", "0"}).out.empty());
}

TEST_CASE("jobs filters by owner and state, and its table leaves out what ended long ago", "[light]") {
  const Scratch scratch;
  const fs::path state = scratch.copy(source_path("tests/fixtures/state-v2/state"), "state");
  {
    SQLite::Database database(state / "state.db", SQLite::OPEN_READWRITE);
    v1::JobRecord record;
    REQUIRE(record.ParseFromString(
        database.execAndGet("SELECT record FROM jobs WHERE sequence = 1").getString()));
    record.set_finished_ms(unix_ms_now() - Milliseconds(std::chrono::days(2)).count());
    const std::string bytes = record.SerializeAsString();
    SQLite::Statement update(database, "UPDATE jobs SET record = ? WHERE sequence = 1");
    update.bind(1, bytes.data(), static_cast<int>(bytes.size()));
    update.exec();
  }
  const TestCluster cluster({}, state);
  CHECK_THAT(cluster.call({"jobs"}).out, has("job-2") && !has("job-1"));
  CHECK_THAT(cluster.call({"jobs", "--all"}).out, has("job-1"));
  CHECK(cluster.query({"jobs", "--owner", "research"}).size() == 2);
  CHECK(cluster.query({"jobs", "--owner", "research", "--state", "queued,running"}).size() == 1);
  CHECK(cluster.call({"jobs", "--state", "done"}).code == 2);
  cluster.call({"drain", "b", "--reason", "new disks"});
  CHECK(cluster.query({"nodes"})[1]["reason"] == "new disks");
}

TEST_CASE("the Python client sweeps, waits, enters and downloads") {
  TestCluster cluster;
  cluster.start_worker("a", 3);
  const ScriptJob job("echo $X > result; echo first; echo last; test $X != idle || sleep 1000");
  const Result result = python(cluster, R"py(
import sys, time, tlcoord
client, job, laptop = tlcoord.Client(), sys.argv[1], sys.argv[2]
ids = client.sweep(job, {"env.X": ["a,b", 2]}, {"upload": True})
last = client.submit(job, {"env.X": "idle", "after": ids})
assert [each["state"] for each in client.wait_all(ids)] == ["succeeded"] * 2
client.download(ids[0], to=laptop)
assert open(laptop + "/result").read() == "a,b\n"
assert [line.split()[-1] for line in client.logs(ids[1], tail=1)] == ["last"]
while not client.jobs(state="running"):
    time.sleep(0.02)
assert client.exec(last, ["sh", "-c", "echo $X"]).stdout == "idle\n"
client.cancel(*ids, last)
assert client.wait(last)["cancelled_by"] == "client" and client.jobs(owner="nobody") == []
assert len(client.jobs(owner=["nobody", "client"])) == 3
assert client.check()[0]["ok"] and client.nodes()[0]["name"] == "a"
)py",
                               {job / "job.json", cluster / "laptop"});
  INFO(result.err);
  CHECK(result.code == 0);
}

}  // namespace tlcoord::test
