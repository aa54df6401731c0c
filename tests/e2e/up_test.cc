// tlcoord up and down, against real sshds in network namespaces.
#include <fcntl.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/host.h"
#include "tests/support/network.h"
#include "tests/support/scripts.h"
#include "tests/support/storage.h"
#include "tests/support/web.h"

namespace tlcoord::test {
namespace {

constexpr int kHosts = 3;
constexpr uid_t kLogin = 54321;

// Hosts h0 to h2, on which the user "login" has no root and one shared home. This machine's users and home
// folders are hidden by mounts that only the test sees.
class SshHosts : public Scratch {
 public:
  explicit SshHosts(const std::string& sshd) {
    fs::permissions(path(), fs::perms::others_exec, fs::perm_options::add);
    for (const char* key : {"host-key", "user-key"})
      REQUIRE(run_tool({"ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path() / key}).code == 0);
    write("home/.profile", "");
    REQUIRE(chown((path() / "home").c_str(), kLogin, kLogin) == 0);
    write("passwd", fmt::format("root:*:0:0::{0}/laptop:/bin/sh\n"
                                "sshd:*:54320:54320::/run:/bin/false\n"
                                "login:*:{1}:{1}::{0}/home:/bin/sh\n"
                                "research:*:54322:54322::/run:/bin/sh\n",
                                path().string(), kLogin));
    REQUIRE(mount((path() / "passwd").c_str(), "/etc/passwd", nullptr, MS_BIND, nullptr) == 0);
    REQUIRE(mount("none", "/run", "tmpfs", 0, "mode=755") == 0);
    make_folders("/run/sshd");
    write("sshd_config",
          fmt::format(
              "HostKey {0}/host-key\nAuthorizedKeysFile {0}/user-key.pub\nStrictModes no\nPidFile none\n",
              path().string()));
    std::string config = fmt::format(
        "User login\nIdentityFile {}/user-key\nStrictHostKeyChecking accept-new\n", path().string());
    for (int host = 0; host < kHosts; ++host) {
      config += fmt::format("Host h{}\n  HostName 10.99.0.{}\n", host, 10 + host);
      const File log(path() / "sshd.log", O_WRONLY | O_CREAT | O_APPEND);
      network_.on_host(host, [&] {
        servers_.push_back(
            spawn({.arguments = {sshd, "-D", "-e", "-f", path() / "sshd_config"}, .errors = log.fd()}));
      });
    }
    fs::permissions(write("laptop/.ssh/config", config + "Host dead\n  HostName 10.99.0.1\n"),
                    fs::perms::owner_read);
    for (int host = 0; host < kHosts; ++host)
      eventually("sshd", [&] { return run_tool({"ssh", fmt::format("h{}", host), "true"}).code == 0; });
  }

  ~SshHosts() {
    call({"down", "--now"});
    for (const pid_t pid : servers_) {
      kill(pid, SIGKILL);
      waitpid(pid, nullptr, 0);
    }
    umount2("/etc/passwd", MNT_DETACH);
  }

  // With the programs under `prefix`.
  Result call(const Words& words,
              const fs::path& prefix = sibling_program("tlcoord").parent_path().parent_path()) const {
    return run_tool(Words{prefix / "bin/tlcoord"} + words,
                    {{"HOME", path() / "laptop"}, {"XDG_CONFIG_HOME", ""}, {"TLCOORD_CONFIG", ""}});
  }
  Json query(const Words& words) const { return Json::parse(call(words + Words{"--json"}).out); }
  Words releases() const { return list_folder(path() / "home/.local/share/tlcoord/releases"); }

 private:
  PrivateNetwork network_{kHosts};
  std::vector<pid_t> servers_;
};

// This build, with one file changed.
fs::path later_release(const Scratch& scratch) {
  make_folders(scratch / "later/bin");
  for (const char* name : {"tlcoord", "tlworker", "tlrank", "tlkeeper"})
    scratch.copy(sibling_program(name), fmt::format("later/bin/{}", name));
  make_folders(scratch / "later/share");
  scratch.copy(python_folder().parent_path(), "later/share/tlcoord");
  scratch.write("later/share/tlcoord/python/NEWS", "later");
  return scratch / "later";
}

}  // namespace

TEST_CASE("up makes, grows and upgrades a cluster over SSH without root, and down removes it") {
  const std::string sshd = find_program("sshd", current_environment()["PATH"]);
  if (geteuid() != 0 || sshd.empty()) return skip("it needs root, and sshd in the PATH");
  if (!PrivateNetwork::enter()) return skip("this system allows no network namespaces");
  if (!enter_private_mounts()) return;
  const SshHosts hosts(sshd);
  CHECK_THAT(hosts.call({"up", "h0", "dead"}).err, has("dead: cannot log in") && has("Connection refused"));
  CHECK(hosts.releases().empty());

  const Result made = hosts.call({"up", "h0", "h1"});
  INFO(made.out << made.err);
  REQUIRE(made.code == 0);
  CHECK_THAT(made.err, has("all ranks run as login"));
  const ScriptJob job("echo $(id -un) $MASTER_ADDR > who-$RANK; test -z $STAY || { " + kIdle + "; }", 2);
  const Words spread = {"upload=true", "resources.ranks_per_node=1"};
  REQUIRE(hosts.call(job.command("submit", spread, {"--wait"})).code == 0);
  hosts.call({"download", "job-1", "--to", hosts / "files"});
  CHECK(contents(hosts / "files/who-1") == "login 10.99.0.10\n");
  CHECK_THAT(hosts.call({"token", "create", "guest", "--max-priority", "0"}).out,
             has("address: 10.99.0.10:7420"));

  // A program that cannot restart runs on through an upgrade, and its nodes follow when it ends.
  hosts.call(job.command("submit", spread + Words{"env.STAY=1"}));
  eventually("the job", [&] { return hosts.query({"status", "job-2"})["state"] == "running"; });
  CHECK_THAT(hosts.call({"up", "h2"}, later_release(hosts)).out,
             has("h1 upgrades by itself") && has("has 3 nodes"));
  CHECK(hosts.query({"status", "job-2"})["state"] == "running");
  CHECK_THAT(hosts.call({"down"}).err, has("job-2") && has("--now"));
  hosts.call({"cancel", "job-2"});
  // A worker that has not reconnected to the new coordinator is still listed as ready.
  for (const char* name : {"h0", "h1"}) {
    const fs::path node = hosts / "home/.local/share/tlcoord/nodes" / name;
    eventually("the worker's restart", [&] {
      std::error_code missing;
      return fs::read_symlink(node / "worker.running", missing) == fs::read_symlink(node / "release");
    });
  }
  eventually("the upgrade", [&] {
    return hosts.query({"nodes"}).dump().find("draining") == std::string::npos &&
           hosts.query({"nodes"}).dump().find("lost") == std::string::npos;
  });
  CHECK(hosts.call({"up"}, hosts / "later").code == 0);
  CHECK(hosts.releases().size() == 1);

  CHECK(hosts.call({"down", "h2"}).code == 0);
  CHECK(hosts.query({"nodes"}).size() == 2);
  const Result removed = hosts.call({"down"});
  CHECK(removed.code == 0);
  CHECK_THAT(removed.err, has("what uploaded jobs wrote is still on h1"));
  CHECK(hosts.releases().empty());
  CHECK(list_folder(hosts / "laptop/.config/tlcoord").empty());
  const std::string count_daemons =
      "cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -c $HOME/'[.]local/share'";
  CHECK(run_tool({"ssh", "h0", count_daemons}).out == "0\n");
}

TEST_CASE("after up --sudo, a token's jobs run as its Unix user, and others as the login") {
  const std::string sshd = find_program("sshd", current_environment()["PATH"]);
  if (geteuid() != 0 || sshd.empty() || !path_exists("/etc/sudoers"))
    return skip("it needs root, sudo, and sshd in the PATH");
  if (!PrivateNetwork::enter()) return skip("this system allows no network namespaces");
  if (!enter_private_mounts()) return;
  const SshHosts hosts(sshd);
  const Words up = {"up", "h0", "--sudo", "--dir", hosts / "opt"};
  CHECK_THAT(hosts.call(up).err, has("h0") && has("sudo"));

  const fs::path sudoers = hosts.write("sudoers", "login ALL=(ALL) NOPASSWD: ALL\n");
  REQUIRE(mount(sudoers.c_str(), "/etc/sudoers", nullptr, MS_BIND, nullptr) == 0);
  const Result made = hosts.call(up);
  INFO(made.out << made.err);
  REQUIRE(made.code == 0);
  const fs::path config =
      hosts.write("research.yaml", hosts.call({"token", "create", "research", "--user", "research"}).out);
  const ScriptJob job("id -un");
  CHECK(hosts.call(job.command("submit", {"upload=true"}, {"--wait"})).code == 0);
  CHECK_THAT(hosts.call({"logs", "job-1"}).out, has("login"));
  eventually("the token", [&] { return hosts.call({"jobs", "--config", config}).code == 0; });
  CHECK(hosts.call(job.command("submit", {"upload=true"}, {"--wait", "--config", config})).code == 0);
  CHECK_THAT(hosts.call({"logs", "job-2"}).out, has("research"));
  CHECK(hosts.call({"down"}).code == 0);
  CHECK(!path_exists(hosts / "opt/releases"));
}

}  // namespace tlcoord::test
