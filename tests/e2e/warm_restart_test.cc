// Warm restarts of Python programs. tests/gpu/warm_restart.py has those of PyTorch and Transformers.

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

const std::string kPackage = R"(
import atexit, os, time
IMPORTED_AT = time.time()
SETTING = os.environ.get("SETTING")
os.environ["SET_BY_PACKAGE"] = "yes"
print("the package is loading")
atexit.register(lambda: open("exits", "a").write("package\n"))
)";

// It writes what it has seen to "seen-<attempt>", and then waits to be stopped.
std::string script_with(const std::string& above_imports) {
  return R"(import atexit, os, signal, sys, time
started_at = time.time()
print("the script is starting", file=open("starts", "a"))
atexit.register(lambda: open("exits", "a").write("script\n"))
)" + above_imports +
         R"(
above = [sorted(os.environ), "package" in sys.modules, sys.path[:]]
import json, random
import package, own
seen = {"above": above, "arguments": [sys.argv, sys.orig_argv], "main": [__name__, __file__], "folder": os.getcwd(),
        "signals": [str(signal.getsignal(each)) for each in signal.valid_signals()],
        "set_by_package": os.environ["SET_BY_PACKAGE"], "oom": open("/proc/self/oom_score_adj").read()}
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print(json.dumps({"seen": seen, "is_warm": package.IMPORTED_AT < started_at, "setting": package.SETTING,
                  "own": own.VALUE, "random": random.random(), "pid": os.getpid()}),
      file=open("seen-" + os.environ["TL_ATTEMPT"], "w"), flush=True)
time.sleep(1000)
)";
}

class Restarted {
 public:
  void start(const std::string& above_imports, const std::string& more_in_package = "",
             const Words& flags = {}) {
    job.emplace(script_with(above_imports));
    job->write("site-packages/package.py", kPackage + more_in_package);
    job->write("own.py", "VALUE = 1\n");
    for (const auto& [name, text] : more_files) job->write(name, text);
    cluster.start_worker("a", 1, flags);
    id = cluster.submit(*job, settings);
    first = seen(0);
  }

  Json seen(int attempt) const { return Json::parse(job->line_in(fmt::format("seen-{}", attempt))); }
  void wait_for_spare() const {
    eventually("the spare", [&] { return cluster.status(id)["ranks"][0]["warm_restart_ready"] == true; });
  }
  void wait_for_notice(const std::string& words) const {
    eventually(words, [&] { return cluster.status(id)["notices"].dump().find(words) != std::string::npos; });
  }
  Json restart() const {
    kill(first["pid"], SIGKILL);
    return seen(1);
  }
  void check_restart_is_cold(const std::string& reason, const Json& setting = nullptr) const {
    const Json second = restart();
    CHECK(second["is_warm"] == false);
    CHECK(second["setting"] == setting);
    wait_for_notice(reason);
    CHECK(split(trim(contents(job->path() / "starts")), '\n').size() == 2);
  }

  TestCluster cluster;
  std::optional<PythonJob> job;
  Words settings = {"fault_tolerance.max_restarts=2"};
  std::map<std::string, std::string> more_files;
  std::string id;
  Json first;
};

}  // namespace

TEST_CASE_METHOD(Restarted, "a warm start equals a cold one, and runs the user's code as it is now") {
  start(R"(os.environ["SETTING"] = os.path.join("a", "b"))");
  wait_for_spare();
  CHECK(cluster.status(id)["ranks"][0]["spare_memory"] > 0);
  CHECK(contents(job->path() / "starts") == "the script is starting\n");
  job->write("own.py", "VALUE = 22\n");
  const Json second = restart();
  CHECK(first["is_warm"] == false);
  CHECK(second["is_warm"] == true);
  CHECK(second["seen"] == first["seen"]);
  CHECK(second["setting"] == "a/b");
  CHECK(second["own"] == 22);
  CHECK(second["random"] != first["random"]);

  wait_for_spare();
  kill(second["pid"], SIGKILL);
  CHECK(seen(2)["is_warm"] == true);
  wait_for_spare();
  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["notices"].empty());
  CHECK(contents(job->path() / "exits") == "package\nscript\n");
  CHECK(cluster.call({"logs", id, "--attempt", "2"}).out == "[rank 0, attempt 2] the package is loading\n");
  const std::string children = fmt::format("/proc/{0}/task/{0}/children", cluster.worker("a").pid());
  eventually("the spare's end", [&] { return File(children, O_RDONLY).read_at(0, 100).empty(); });
}

TEST_CASE_METHOD(Restarted, "a restart is cold, and says why, after a change that bears on the imports") {
  start(R"(os.environ["SETTING"] = "old")");
  wait_for_spare();
  SECTION("the package is upgraded") {
    job->write("site-packages/package.py", kPackage + "# a new release\n");
    check_restart_is_cold("package.py has changed", "old");
  }
  SECTION("the script sets another value") {
    job->write("train.py", script_with(R"(os.environ["SETTING"] = "new")"));
    check_restart_is_cold("an edit of", "new");
  }
  SECTION("an edit imports more of the user's code") {
    job->write("settings.py", "import os; os.environ['SETTING'] = 'new'");
    job->write("own.py", "import settings\nVALUE = 1\n");
    check_restart_is_cold("an edit of", "old");
  }
  SECTION("a module of the user's takes the package's name") {
    job->write("package.py", kPackage);
    check_restart_is_cold("has the name of a module", "old");
  }
}

TEST_CASE_METHOD(Restarted, "a restart is cold, and says why, where an import cannot be done ahead of time") {
  SECTION("the script computes a variable") {
    start(R"(os.environ["SETTING"] = "{}".format(int(os.environ["TL_ATTEMPT"]) + 5))");
    wait_for_spare();
    check_restart_is_cold("it depends on SETTING", "6");
  }
  SECTION("the package reads the attempt's port") {
    start("", "PORT = os.getenv('MASTER_PORT')");
    wait_for_spare();
    check_restart_is_cold("MASTER_PORT has changed");
  }
  SECTION("the package keeps a copy of the environment") {
    start("", "COPY = dict(os.environ)");
    wait_for_spare();
    check_restart_is_cold("has changed, and the program's imports depend on it");
  }
  SECTION("the package draws from a generator that the script has seeded") {
    start("import random; random.seed(0)", "import random; random.random()");
    wait_for_spare();
    check_restart_is_cold("uses Python's random generator");
  }
  SECTION("the package sets a signal handler") {
    start("", "import signal; signal.signal(signal.SIGUSR1, print)");
    wait_for_spare();
    check_restart_is_cold("sets a signal handler");
  }
  SECTION("the script patches a module between its imports") {
    start("sys.modules['absent'] = None");
    wait_for_spare();
    check_restart_is_cold("train.py:5 sets sys.modules['absent']");
  }
  SECTION("the spare needs more memory than the worker allows") {
    start("", "", {"--spare-memory", "1MiB"});
    wait_for_notice("--spare-memory");
    check_restart_is_cold("--spare-memory");
  }
}

TEST_CASE_METHOD(Restarted, "a variable that only the new attempt sets between two imports is not missed") {
  more_files = {{"site-packages/first.py", ""}};
  start(R"(import first
def configure():
    if os.path.exists("configured"): os.environ["SETTING"] = "late"
configure())");
  wait_for_spare();
  job->write("configured", "");
  CHECK(restart()["setting"] == "late");
  wait_for_notice("the program gave SETTING another value");
}

TEST_CASE_METHOD(Restarted, "warm_restart: false keeps no spare") {
  // A second job shows when the first would have had its spare.
  settings.emplace_back("fault_tolerance.warm_restart=false");
  start("");
  const PythonJob other("import time; time.sleep(1000)");
  cluster.start_worker("b", 1);
  const std::string warm = cluster.submit(other, {"fault_tolerance.max_restarts=1"});
  cluster.running(warm);
  eventually("its spare", [&] { return cluster.status(warm)["ranks"][0]["warm_restart_ready"] == true; });
  CHECK(cluster.status(id)["ranks"][0]["spare_memory"] == 0);
  CHECK(restart()["is_warm"] == false);
}

TEST_CASE("a rank's Python still runs the user's own sitecustomize, and can import tlcoord") {
  const PythonJob job("import sitecustomize, tlcoord; print(sitecustomize.MARK, tlcoord.Client.__name__)");
  job.write("site-packages/sitecustomize.py", "MARK = 'theirs'\n");
  CHECK_THAT(job.run().out, has("theirs Client"));
}

}  // namespace tlcoord::test
