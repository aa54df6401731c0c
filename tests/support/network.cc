#include "tests/support/network.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/process.h"
#include "common/base/text.h"

namespace tlcoord::test {
namespace {

File current_namespace() { return {"/proc/thread-self/ns/net", O_RDONLY}; }

void join(const File& space) {
  if (setns(space.fd(), CLONE_NEWNET) != 0) throw Error("cannot change the namespace: {}", errno_text());
}

void ip(const std::string& arguments) {
  Launch launch{.arguments = split("ip " + arguments, ' '), .output = STDERR_FILENO, .errors = STDERR_FILENO};
  launch.arguments[0] = find_program("ip", "/usr/sbin:/usr/bin:/sbin:/bin");
  int status = 0;
  if (waitpid(spawn(launch), &status, 0) < 0 || status != 0) throw Error("'ip {}' failed", arguments);
}

}  // namespace

bool PrivateNetwork::enter() {
  if (unshare(CLONE_NEWNET) == 0) return true;
  const uid_t user = geteuid();
  const gid_t group = getegid();
  // Tried in a child first: some systems grant the namespace and then no rights in it.
  const auto become_root_of_own_namespace = [&] {
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0) return false;
    try {
      File("/proc/self/setgroups", O_WRONLY).write("deny");
      File("/proc/self/uid_map", O_WRONLY).write(fmt::format("0 {} 1", user));
      File("/proc/self/gid_map", O_WRONLY).write(fmt::format("0 {} 1", group));
    } catch (const FileError&) {
      return false;
    }
    return unshare(CLONE_NEWNET) == 0;
  };
  const pid_t child = fork();
  if (child == 0) _exit(become_root_of_own_namespace() ? 0 : 1);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0 && become_root_of_own_namespace();
}

PrivateNetwork::PrivateNetwork(int hosts) : bridge_(current_namespace()) {
  ip("link set lo up");
  ip("link add name hub up type bridge");
  ip(fmt::format("address add {}/24 dev hub", kBridgeAddress));
  for (int host = 0; host < hosts; ++host) {
    if (unshare(CLONE_NEWNET) != 0) throw Error("cannot make a namespace: {}", errno_text());
    hosts_.push_back(current_namespace());
    ip(fmt::format("link add name wire up type veth peer name to{} netns /proc/{}/fd/{}", host, getpid(),
                   bridge_.fd()));
    ip(fmt::format("address add 10.99.0.{}/24 dev wire", 10 + host));
    ip("link set lo up");
    join(bridge_);
    set_link(host, true);
  }
}

void PrivateNetwork::on_host(int host, const std::function<void()>& start) const {
  join(hosts_.at(host));
  start();
  join(bridge_);
}

void PrivateNetwork::isolate(int host) {
  ip(fmt::format("link set to{} type bridge_slave isolated on", host));
}

void PrivateNetwork::set_link(int host, bool is_up) {
  ip(fmt::format("link set to{} up {}", host, is_up ? "master hub" : "nomaster"));
}

}  // namespace tlcoord::test
