#include <sys/stat.h>

#include <fstream>

#include "tests/support/scripts.h"

namespace tlcoord::test {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr int64_t kBytesPerByte = 5;  // each has four of shadow
#else
constexpr int64_t kBytesPerByte = 1;
#endif

int64_t disk_use(const fs::path& folder) {
  int64_t bytes = 0;
  std::error_code error;
  for (fs::recursive_directory_iterator at(folder, error), end; !error && at != end; at.increment(error)) {
    if (struct stat status{}; stat(at->path().c_str(), &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

int64_t peak_memory_kib(pid_t pid) {
  std::string status;
  std::getline(std::ifstream(fmt::format("/proc/{}/status", pid)), status, '\0');
  return std::stoll(status.substr(status.find("VmHWM:") + 6));
}

}  // namespace

TEST_CASE("logs show progress bars, colours, binary bytes and long lines safely, also of a lost node") {
  TestCluster cluster;
  cluster.start_worker("a", 1);
  const ScriptJob job(R"(printf '10%%\r55%%\r100%%\n\033[31mred\033[0m\r\n\377\000\033]0;title\n' >&2
                         head -c 3000000 /dev/zero | tr '\0' x; printf '\nno newline'; exec sleep 1000)");
  const std::string id = cluster.submit(job, {});
  eventually("the logs", [&] {
    const std::string out = cluster.call({"logs", id}).out;
    return out.find("no newline") != std::string::npos && out.find("title") != std::string::npos;
  });
  cluster.worker("a").signal(SIGKILL);
  const std::string out = cluster.call({"logs", id}).out;
  CHECK(std::count(out.begin(), out.end(), 'x') == 3'000'000);
  CHECK_THAT(out.substr(out.rfind('x')),
             has("[rank 0] 100%\n[rank 0] red\n[rank 0] \uFFFD\uFFFD\uFFFD]0;title\n") && !has("55%"));
}

TEST_CASE("no output is lost to /dev/stdout or in a filter, whatever the job's environment") {
  const ScriptJob job("");
  const Json command = {"bash", "-c",
                        "echo one; echo two > /dev/stdout; exec > >(sleep 0.1; cat); echo three"};
  job.write("libstdc++.so.6", "");
  CHECK_THAT(job.run({"command=" + command.dump(), "env.TMPDIR=/nonexistent",
                      "env.LD_LIBRARY_PATH=" + job.path().string()})
                 .out,
             has("[rank 0] one\n[rank 0] two\n[rank 0] three\n"));
}

TEST_CASE("a rank that prints 1 GB loses no node, grows no daemon, and leaves its newest output") {
  TestCluster cluster({"--log-limit", "16MiB"});
  std::map<pid_t, int64_t> kib_before;
  for (const pid_t daemon : {cluster.start_worker("a", 1).pid(), cluster.coordinator().pid()})
    kib_before[daemon] = peak_memory_kib(daemon);
  const ScriptJob job(
      "yes 0123456789012345678901234567890123456789 | head -c 1000000000; echo; echo the end; echo > "
      "printed; exec sleep 1000");
  const std::string id = cluster.submit(job, {});
  job.line_in("printed");
  eventually("the worker's disk to be freed", [&] { return disk_use(cluster / "a") < 66 << 20; });
  cluster.call({"cancel", id});
  CHECK(cluster.finish(id)["failures"].empty());
  eventually("the last line", [&] { return cluster.call({"logs", id}).out.ends_with("[rank 0] the end\n"); });
  const std::string out = cluster.call({"logs", id}).out;
  CHECK_THAT(out.substr(0, 200), has("output is missing here") && !has("\uFFFD"));
  CHECK(disk_use(cluster / "state/logs") <= 16 << 20);
  for (const auto& [daemon, kib] : kib_before)
    CHECK(peak_memory_kib(daemon) - kib < kBytesPerByte * (64 << 10));
}

TEST_CASE("the oldest logs make room for new ones") {
  TestCluster cluster({"--log-limit", "8MiB"});
  cluster.start_worker("a", 1);
  const ScriptJob job("yes | head -c 1900000");
  std::string last;
  for (int i = 0; i < 6; ++i) {
    cluster.finish(last = cluster.submit(job, {}));
    eventually("its log", [&] { return cluster.call({"logs", last}).out.size() == 950'000 * 11; });
  }
  eventually("room", [&] { return disk_use(cluster / "state/logs") <= 8 << 20; });
  CHECK(cluster.call({"logs", "job-1"}).out.starts_with("[rank 0] [tlcoord: output is missing here"));
}

TEST_CASE("finished jobs go after --retention, with their logs, and their ids are not used again") {
  TestCluster cluster({"--retention", "1s"});
  cluster.start_worker("a", 1);
  const ScriptJob job("echo hello");
  for (int i = 0; i < 2; ++i) cluster.finish(cluster.submit(job, {}));
  eventually("the first to go", [&] {
    return cluster.query({"jobs"}).size() == 1 && !path_exists(cluster / "state/logs/job-1");
  });
  cluster.start_coordinator();
  CHECK(cluster.call({"status", "job-1"}).code == 2);
  CHECK(cluster.submit(job, {}) == "job-3");
}

}  // namespace tlcoord::test
