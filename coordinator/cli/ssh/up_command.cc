// tlcoord up. Every step can be repeated, so running it again finishes what a failure has left undone.
#include <sys/utsname.h>
#include <set>
#include <thread>

#include "common/base/text.h"
#include "coordinator/cli/check_text.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/ssh/release.h"
#include "coordinator/cli/ssh/saved_cluster.h"
#include "coordinator/cli/text_output.h"

namespace tlcoord {
namespace {

constexpr int kDefaultPort = 7420;
constexpr double kSecondsToJoin = 60;    // a cold GPU driver takes a while
constexpr double kSecondsToRestart = 5;  // a worker that needs longer is waiting for its jobs
constexpr double kSecondsUntilNotice = 8;
constexpr Milliseconds kPollPeriod{50};
constexpr const char* kAllLines = "1000";

void say(const std::string& line) { show(stdout, line + "\n"); }

SavedCluster with_arguments(SavedCluster cluster, const Arguments& arguments) {
  if (!cluster.hosts.empty() && !path_exists(cluster.client_config)) {  // an earlier try has failed early
    if (!arguments.names.empty()) cluster = {cluster.client_config};
  }
  if (cluster.hosts.empty()) {
    if (arguments.names.empty()) throw InputError("name the hosts, as in 'tlcoord up node-1 node-2'");
    if (path_exists(cluster.client_config))
      throw InputError(
          "{} already leads to a cluster that 'up' has not made; move it away, or pass --config with a new "
          "file",
          cluster.client_config.string());
    if (!arguments.folder.empty() && !arguments.folder.starts_with('/'))
      throw InputError("--dir is '{}'; give an absolute path", arguments.folder);
    cluster.options = {arguments.folder, arguments.sudo};
  } else if ((arguments.sudo && !cluster.options.uses_sudo) ||
             (!arguments.folder.empty() && arguments.folder != cluster.options.dir)) {
    throw InputError(
        "--sudo and --dir stay as they were when the cluster was made; 'tlcoord down' removes it");
  }
  for (const std::string& destination : arguments.names) {
    const std::string name = Host(destination, {}).node_name();
    const auto known = std::ranges::find(cluster.hosts, name,
                                         [](const std::string& each) { return Host(each, {}).node_name(); });
    if (known == cluster.hosts.end()) {
      cluster.hosts.push_back(destination);
    } else if (*known != destination && destination != name) {
      throw InputError("the cluster has {} already, as {}; 'tlcoord down {}' removes that", name, *known,
                       name);
    }
  }
  return cluster;
}

void require_usable(const std::vector<Host>& hosts) {
  utsname own{};
  uname(&own);
  std::map<std::string, std::string> by_machine;
  for (const Host& host : hosts) {
    if (host.fact("machine") != own.machine)
      throw InputError("{} is {}, and these programs are for {}; run 'tlcoord up' on a machine of its kind",
                       host.destination(), host.fact("machine"), own.machine);
    if (const auto [other, is_new] = by_machine.emplace(host.fact("boot"), host.destination()); !is_new)
      throw InputError("{} and {} are the same machine; name it once", other->second, host.destination());
  }
}

void choose_address(const std::string& flag, const std::vector<Host>& hosts, SavedCluster& cluster) {
  if (!flag.empty()) {
    const HostPort address = HostPort::parse(flag, "--address");
    if (is_wildcard(address.host) || address.port == 0)
      throw InputError("--address is {}; give the name and port at which workers reach {}", flag,
                       hosts[0].node_name());
    cluster.address = address.to_string();
    cluster.listen = HostPort{is_loopback(address.host) ? address.host : "0.0.0.0", address.port}.to_string();
  } else if (cluster.address.empty()) {
    cluster.address = cluster.listen = HostPort{hosts[0].fact("address"), kDefaultPort}.to_string();
  }
  const std::string host = HostPort::parse(cluster.address, "the address at which SSH arrives").host;
  if (hosts.size() > 1 && is_loopback(host))
    throw InputError(
        "other hosts cannot reach the coordinator at {}; name {} by its address on their network, or pass "
        "--address",
        cluster.address, hosts[0].node_name());
}

// Only the hosts that were just named can be strangers.
void refuse_hosts_of_others(const std::vector<Host>& hosts, const SavedCluster& cluster,
                            const SavedCluster& before) {
  for (const Host& host : hosts) {
    const std::string address = host.fact("joined");
    if (address.empty() || std::ranges::count(before.hosts, host.destination()) > 0) continue;
    if (address != cluster.address)
      throw InputError(
          "{} belongs to the cluster at {}; remove it there with 'tlcoord down', or pass another --dir and "
          "--address",
          host.destination(), address);
    if (&host == &hosts.front())
      show_notice(fmt::format("{} already runs a cluster; {} now leads to that same one", host.node_name(),
                              cluster.client_config.string()));
  }
}

// Writes the client's config with the first address that answers.
Access connect_client(const Host& head, const SavedCluster& cluster) {
  const TemporaryFolder scratch("tlcoord-up");
  write_file(scratch.path() / "client.yaml", head.manage("read", {"coordinator/client.yaml", kAllLines}),
             0600);
  Access access = read_access_file(scratch.path() / "client.yaml");
  access.source = cluster.client_config;
  const HostPort inner = access.address;
  std::vector<HostPort> addresses = {{head.real_name(), inner.port}, inner};
  if (path_exists(cluster.client_config))
    addresses.insert(addresses.begin(), read_access_file(cluster.client_config).address);
  for (const HostPort& address : addresses) {
    access.address = address;
    try {
      Client(access).nodes();
    } catch (const AccessError&) {
      continue;
    }
    write_access_file(cluster.client_config, access);
    return access;
  }
  access.address = {"127.0.0.1", inner.port};
  write_access_file(cluster.client_config, access);
  throw AccessError(
      "the coordinator runs, but this machine cannot reach it at {0}. Open port {1} there, or keep 'ssh -N "
      "-L {1}:{0} {2}' running; then run 'tlcoord up' again",
      inner.to_string(), inner.port, head.destination());
}

std::map<std::string, v1::NodeStatus> nodes_by_name(Client& client) {
  std::map<std::string, v1::NodeStatus> nodes;
  const v1::NodeList list = client.nodes();
  for (const v1::NodeStatus& node : list.nodes()) nodes[node.info().name()] = node;
  return nodes;
}

// `replaced` has the incarnation of each worker that was told to restart. Returns the nodes that have joined.
std::vector<std::string> await_workers(Client& client, const std::vector<Host>& hosts,
                                       std::map<std::string, std::string> replaced) {
  std::vector<std::string> joined;
  const Time start = Clock::now();
  bool has_told = false;
  for (const Host& host : hosts) {
    const std::string& name = host.node_name();
    for (;; std::this_thread::sleep_for(kPollPeriod)) {
      const v1::NodeStatus node = nodes_by_name(client)[name];
      if (node.is_connected() && node.info().incarnation() != replaced[name]) {
        joined.push_back(name);
        break;
      }
      if (node.is_connected() && node.info().awaits_restart() && seconds_since(start) > kSecondsToRestart) {
        say(fmt::format(
            "{} upgrades by itself once its jobs have saved, and those that cannot restart have finished",
            name));
        break;
      }
      if (seconds_since(start) > kSecondsUntilNotice && !std::exchange(has_told, true))
        show_notice(fmt::format("waiting for the worker on {}, whose log ends: {}", name,
                                trim(host.manage("read", {"worker.log", "1"}))));
      if (seconds_since(start) > kSecondsToJoin)
        throw Error(
            "the worker on {} has not joined; mend the cause and run 'tlcoord up' again. Its log ends:\n{}",
            name, trim(host.manage("read", {"worker.log", "3"})));
    }
  }
  return joined;
}

void tell_of_users(const std::vector<Host>& hosts) {
  std::set<std::string> logins;
  for (const Host& host : hosts) {
    if (host.fact("uid") != "0") logins.insert(host.fact("login"));
  }
  if (logins.empty()) {
    show_notice(fmt::format("jobs run as {}, unless their token has a --user", hosts[0].fact("login")));
    return;
  }
  show_notice(
      fmt::format("without root, all ranks run as {}: any job can reach the others, and the cluster's "
                  "credentials. To give people their own Unix users, make the cluster with --sudo",
                  join({logins.begin(), logins.end()}, " or ")));
}

}  // namespace

ExitStatus up_command(const Arguments& arguments) {
  const SavedCluster before = SavedCluster::load(arguments.config);
  SavedCluster cluster = with_arguments(before, arguments);
  std::vector<Host> hosts = cluster.all_hosts();
  Release release;
  on_each(hosts, [&](Host& host) { host.probe(release.id()); });
  require_usable(hosts);
  choose_address(arguments.address, hosts, cluster);
  refuse_hosts_of_others(hosts, cluster, before);
  cluster.save();  // so that `down` can undo whatever follows

  if (const auto count =
          std::ranges::count(hosts, "", [](const Host& host) { return host.fact("has_release"); });
      count > 0)
    say(fmt::format("copying the programs to {}", count_of(count, "host")));
  on_each(hosts, [&](const Host& host) {
    if (host.fact("has_release").empty())
      host.unpack(release.tarball(),
                  fmt::format("{}/releases/{}.{}", host.fact("dir"), release.id(), host.node_name()));
    host.manage("install_release", {release.id()});
  });

  const Host& head = hosts[0];
  head.manage("start_coordinator", {cluster.address, cluster.listen});
  Client client(connect_client(head, cluster));
  say(fmt::format("the coordinator runs on {}, at {}", head.node_name(), cluster.address));

  const std::string worker_config = head.manage("read", {"coordinator/worker.yaml", kAllLines});
  std::map<std::string, v1::NodeStatus> nodes = nodes_by_name(client);
  std::map<std::string, std::string> replaced;
  std::mutex mutex;
  on_each(hosts, [&](const Host& host) {
    const std::string flags =
        host.fact("uid") == "0" && host.fact("login") != "root" ? "--run-as " + host.fact("login") : "";
    const bool is_upgrading = trim(host.manage("start_worker", {worker_config, flags})) == "upgrading";
    const std::lock_guard lock(mutex);
    if (is_upgrading) replaced[host.node_name()] = nodes[host.node_name()].info().incarnation();
  });

  const std::vector<std::string> joined = await_workers(client, hosts, replaced);
  const v1::NodeList results = joined.empty() ? v1::NodeList() : client.check(joined);
  if (!joined.empty()) say("\n" + checks_to_text(results));
  tell_of_users(hosts);
  say(fmt::format("the cluster has {}, and {} leads to it", count_of(std::ssize(hosts), "node"),
                  cluster.client_config.string()));
  return have_all_passed(results) ? kExitOk : kExitFailed;
}

ExitStatus remote_token_command(const Arguments& arguments) {
  const SavedCluster cluster =
      SavedCluster::require(arguments.config, "give the --state-dir of 'tlcoord serve'");
  std::vector<std::string> words;
  const auto add = [&](const char* flag, const std::optional<std::string>& value) {
    if (value) words.insert(words.end(), {flag, *value});
  };
  add("--role", arguments.role.empty() ? std::nullopt : std::optional(arguments.role));
  add("--user", arguments.unix_user);
  add("--max-gpus", arguments.max_gpus);
  add("--max-priority", arguments.max_priority);
  words.insert(words.end(), {"--", arguments.action});
  if (!arguments.name.empty()) words.push_back(arguments.name);
  ProgramResult result = cluster.head().try_to_manage("token", words);

  // The holder is outside the cluster's network if this machine is.
  if (path_exists(cluster.client_config) && result.output.starts_with("version:") &&
      arguments.role != "worker") {
    const TemporaryFolder scratch("tlcoord-token");
    write_file(scratch.path() / "token.yaml", result.output, 0600);
    Access access = read_access_file(scratch.path() / "token.yaml");
    access.address = read_access_file(cluster.client_config).address;
    result.output = to_yaml(access);
    if (arguments.name == "client") write_access_file(cluster.client_config, access);
  }
  show_result(result.output);
  show(stderr, result.errors);
  return static_cast<ExitStatus>(result.status);
}

}  // namespace tlcoord
