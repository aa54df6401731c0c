// tlcoord down
#include <set>
#include <thread>

#include "common/base/text.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/ssh/saved_cluster.h"
#include "coordinator/cli/text_output.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kPollPeriod{100};

std::vector<v1::JobStatus> unfinished_jobs(Client& client) {
  v1::ListRequest filter;
  for (const v1::JobState state :
       {v1::JOB_STATE_QUEUED, v1::JOB_STATE_STARTING, v1::JOB_STATE_RUNNING, v1::JOB_STATE_RESTARTING})
    filter.add_states(state);
  return client.jobs(filter);
}

// Returns the errors, by destination.
std::map<std::string, std::string> clear_hosts(std::vector<Host> hosts) {
  const auto errors = try_on_each(hosts, [](const Host& host) {
    if (const std::string kept = host.manage("remove"); !kept.empty())
      show_notice(
          fmt::format("what uploaded jobs wrote is still on {}, in {}", host.node_name(), trim(kept)));
  });
  for (const auto& [destination, error] : errors) show(stderr, fmt::format("tlcoord: {}\n", error));
  return errors;
}

void forget_hosts(const std::vector<Host>& hosts, const std::map<std::string, std::string>& errors,
                  bool is_forced, SavedCluster& cluster) {
  for (const Host& host : hosts) {
    if (is_forced || !errors.contains(host.destination())) std::erase(cluster.hosts, host.destination());
  }
  cluster.save();
  if (!errors.empty() && !is_forced)
    throw Error("some hosts were not cleared; try again, or pass --now to forget them as they are");
}

// Until the jobs that were on the node have ended, are back in the queue, or run elsewhere with their files.
void await_departures(Client& client, const std::string& node) {
  std::set<std::string> leaving;
  for (bool is_first = true;; is_first = false, std::this_thread::sleep_for(kPollPeriod)) {
    std::set<std::string> still;
    for (const v1::JobStatus& job : unfinished_jobs(client)) {
      const bool is_there = std::ranges::count(job.ranks(), node, &v1::RankStatus::node) > 0;
      const bool is_moving = leaving.contains(job.id()) && job.state() != v1::JOB_STATE_RUNNING;
      if ((is_there || is_moving) && job.queue_position() == 0) still.insert(job.id());
    }
    leaving = still;
    if (leaving.empty()) return;
    if (is_first)
      show_notice(fmt::format(
          "waiting for {} to leave {}; jobs that cannot restart finish first, unless you pass --now",
          join({leaving.begin(), leaving.end()}, ", "), node));
  }
}

void remove_some(SavedCluster& cluster, const Arguments& arguments) {
  const std::vector<Host> all = cluster.all_hosts();
  std::vector<Host> hosts;
  for (const std::string& destination : arguments.names) {
    const auto host = std::ranges::find(all, Host(destination, {}).node_name(), &Host::node_name);
    if (host == all.end())
      throw InputError("the cluster has no host '{}'; it has {}", destination, join(cluster.hosts, ", "));
    if (host == all.begin())
      throw InputError("{} runs the coordinator; 'tlcoord down' without hosts removes the whole cluster",
                       destination);
    hosts.push_back(*host);
  }
  Client client(read_access_file(cluster.client_config));
  const auto joined = [&](const std::function<bool(const v1::NodeStatus&)>& holds) {
    std::vector<std::string> names;
    const v1::NodeList nodes = client.nodes();
    for (const v1::NodeStatus& node : nodes.nodes()) {
      if (std::ranges::count(hosts, node.info().name(), &Host::node_name) > 0 && holds(node))
        names.push_back(node.info().name());
    }
    return names;
  };
  const std::vector<std::string> nodes = joined([](const v1::NodeStatus& /*node*/) { return true; });
  for (const std::string& node : nodes) client.drain(node, true, arguments.now, "it is being removed");
  for (const std::string& node : nodes) await_departures(client, node);

  const auto errors = clear_hosts(hosts);
  std::vector<Host> asked = hosts;
  std::erase_if(hosts, [&](const Host& host) { return errors.contains(host.destination()); });
  while (!joined([](const v1::NodeStatus& node) { return node.state() != v1::NODE_STATE_LOST; }).empty())
    std::this_thread::sleep_for(kPollPeriod);
  if (arguments.now) hosts = asked;
  client.remove_nodes(joined([](const v1::NodeStatus& node) { return node.state() == v1::NODE_STATE_LOST; }));
  forget_hosts(asked, errors, arguments.now, cluster);
  show_result(fmt::format("removed {}\n", join(arguments.names, ", ")));
}

// Has every job save and stop, or without `is_forced` refuses if there is any.
void end_jobs(const SavedCluster& cluster, bool is_forced) {
  if (!path_exists(cluster.client_config)) return;  // `up` never got as far as a coordinator
  try {
    Client client(read_access_file(cluster.client_config));
    const std::vector<v1::JobStatus> jobs = unfinished_jobs(client);
    if (!jobs.empty() && !is_forced)
      throw InputError(
          "the cluster has {} that did not end yet, such as {}; wait, or pass --now to have them save and "
          "stop",
          count_of(std::ssize(jobs), "job"), jobs[0].id());
    for (auto job = jobs.rbegin(); job != jobs.rend(); ++job) client.cancel(job->id());
    for (const v1::JobStatus& job : jobs) client.watch(job.id(), [](const v1::JobStatus& /*status*/) {});
  } catch (const AccessError& error) {
    if (!is_forced)
      throw AccessError("{}. Jobs may be running; --now removes the cluster anyway", error.what());
  }
}

void remove_all(SavedCluster& cluster, bool is_forced) {
  end_jobs(cluster, is_forced);
  std::vector<Host> workers = cluster.all_hosts();
  const std::vector<Host> head = {workers.front()};
  workers.erase(workers.begin());
  forget_hosts(workers, clear_hosts(workers), is_forced, cluster);
  forget_hosts(head, clear_hosts(head), is_forced, cluster);
  cluster.erase();
  show_result("the cluster is removed\n");
}

}  // namespace

ExitStatus down_command(const Arguments& arguments) {
  SavedCluster cluster = SavedCluster::require(arguments.config, "there is nothing to remove");
  if (arguments.names.empty()) {
    remove_all(cluster, arguments.now);
  } else {
    remove_some(cluster, arguments);
  }
  return kExitOk;
}

}  // namespace tlcoord
