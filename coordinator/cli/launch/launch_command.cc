#include <unistd.h>

#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/rpc/resolver.h"
#include "common/spec/job_check.h"
#include "common/spec/job_file.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/launch/console.h"
#include "coordinator/cli/private_cluster.h"
#include "coordinator/cli/progress_display.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/cli/upload.h"
#include "proto/job/command.proto.h"
#include "proto/job/resources.proto.h"

namespace tlcoord {
namespace {

// What describes the caller's machine or session, and would be wrong on another.
const std::set<std::string> kLocalVariables = {
    "_",      "CUDA_VISIBLE_DEVICES", "DISPLAY",    "HOSTNAME",       "OLDPWD",  "PWD",
    "SHLVL",  "SSH_AUTH_SOCK",        "SSH_CLIENT", "SSH_CONNECTION", "SSH_TTY", "TLCOORD_CONFIG",
    "TMPDIR", "XDG_RUNTIME_DIR"};

// What describes the caller's account, and would be wrong for ranks that run as another user.
const std::set<std::string> kAccountVariables = {
    "HOME", "LOGNAME", "USER", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"};

int count_in(const std::string& flag, const std::string& text, int least = 1, int most = kMaxWorldSize) {
  const int64_t count = parse_integer(text).value_or(-1);
  if (count < least || count > most)
    throw InputError("--{} has '{}'; give a number from {} to {}", flag, text, least, most);
  return static_cast<int>(count);
}

struct Shape {
  int least_nodes = 1;
  int most_nodes = 1;
  int per_node = 1;
  bool on_cpus = false;
};

// `nodes` is the cluster's, or nothing for this machine.
Shape shape_of(const LaunchFlags& flags, const std::optional<v1::NodeList>& nodes) {
  const std::vector<std::string> range = split(flags.get("nnodes", "1"), ':');
  Shape shape{count_in("nnodes", range.front()), count_in("nnodes", range.back())};
  if (range.size() > 2 || shape.least_nodes > shape.most_nodes)
    throw InputError("--nnodes is '{}'; give N or MIN:MAX", flags.get("nnodes"));
  if (flags.has("standalone") && shape.least_nodes > 1)
    throw InputError("--standalone is for one node; remove it or --nnodes");
  if (flags.has("standalone")) shape.most_nodes = 1;
  const std::string wanted = flags.get("nproc-per-node", "1");
  if (wanted != "auto" && wanted != "cpu" && wanted != "gpu") {
    shape.per_node = count_in("nproc-per-node", wanted);
    return shape;
  }
  // Find the largest number of devices that enough of the nodes have.
  std::vector<int> gpus;
  std::vector<int> slots;
  for (const v1::NodeStatus& node : nodes ? nodes->nodes() : v1::NodeList::default_instance().nodes()) {
    if (node.state() != v1::NODE_STATE_READY) continue;
    gpus.push_back(node.info().gpus_size());
    slots.push_back(node.info().cpu_slots());
  }
  if (!nodes) {
    gpus = {wanted == "cpu" ? 0 : static_cast<int>(find_gpus().gpus.size())};
    slots = {usable_cores()};
  }
  const auto common = [&](std::vector<int> counts) {
    std::sort(counts.rbegin(), counts.rend());
    return shape.least_nodes <= std::ssize(counts) ? counts[shape.least_nodes - 1] : 0;
  };
  shape.on_cpus = wanted == "cpu" || (wanted == "auto" && common(gpus) == 0);
  shape.per_node = common(shape.on_cpus ? slots : gpus);
  if (shape.per_node == 0)
    throw InputError("--nproc-per-node {} needs {} with {}; give a number", wanted,
                     count_of(shape.least_nodes, "node"), shape.on_cpus ? "a ready worker" : "GPUs");
  return shape;
}

std::vector<std::string> command_of(const LaunchFlags& flags) {
  if (flags.script.empty()) throw InputError("the script is missing; see 'tlcoord launch --help'");
  if (flags.has("no-python") && flags.has("module"))
    throw InputError("--no-python and --module exclude each other");
  if (flags.has("no-python")) return flags.script;
  Environment environment = current_environment();
  std::string python = find_program(environment["PYTHON_EXEC"], environment["PATH"]);
  for (const char* name : {"python", "python3"}) {
    if (python.empty() && environment["PYTHON_EXEC"].empty())
      python = find_program(name, environment["PATH"]);
  }
  if (python.empty())
    throw InputError(
        "there is no Python in PYTHON_EXEC or the PATH; activate its environment, or pass --no-python");
  if (!flags.has("module") && !path_exists(flags.script[0]))
    throw InputError("there is no script '{}'; for a module pass -m, and for a program --no-python",
                     flags.script[0]);
  std::vector<std::string> words = {fs::absolute(python), "-u"};
  if (flags.has("module")) words.emplace_back("-m");
  words.insert(words.end(), flags.script.begin(), flags.script.end());
  return words;
}

JobFile job_of(const LaunchFlags& flags, const Shape& shape) {
  YamlNode words{.kind = YamlNode::Kind::kList, .key = "command", .place = "launch"};
  for (const std::string& word : command_of(flags)) {
    if (find_invalid_utf8(word) != std::string::npos)
      throw InputError("the argument '{}' is not UTF-8", word);
    words.children.push_back({.kind = YamlNode::Kind::kScalar, .text = word, .place = "launch"});
  }
  const int64_t most = int64_t{shape.most_nodes} * shape.per_node;
  const int64_t least = int64_t{shape.least_nodes} * shape.per_node;
  std::vector<std::string> settings = {
      least == most ? fmt::format("resources.world_size={}", most)
                    : fmt::format("resources.world_size={{min: {}, max: {}}}", least, most),
      fmt::format("resources.ranks_per_node={}", shape.per_node),
      fmt::format("resources.device={}", shape.on_cpus ? "cpu" : "auto"),
      fmt::format("fault_tolerance.max_restarts={}",
                  count_in("max-restarts", flags.get("max-restarts", "0"), 0, 1'000'000)),
      fmt::format("fault_tolerance.grace_period={}s",
                  count_in("shutdown-timeout", flags.get("shutdown-timeout", "30"), 0, 1'000'000))};
  if (flags.has("upload")) settings.emplace_back("upload=true");
  settings.insert(settings.end(), flags.overrides.begin(), flags.overrides.end());
  const std::string name = flags.has("module") ? flags.script[0] : fs::path(flags.script[0]).stem().string();
  JobFile file = read_job_document({.kind = YamlNode::Kind::kMap, .place = "launch", .children = {words}},
                                   fs::current_path() / (name + ".yaml"), settings);
  if (world_size(file.job) != most || file.job.resources().ranks_per_node() != shape.per_node)
    throw InputError("--set cannot change the number of ranks; use --nnodes and --nproc-per-node");
  if (flags.has("role")) file.job.mutable_command()->set_role(printable(flags.get("role")));
  file.job.mutable_command()->set_run_id(printable(flags.get("rdzv-id")));
  file.job.mutable_command()->set_expands_local_rank(true);
  const bool states_threads = file.document.find("resources")->find("threads_per_rank") != nullptr;
  file.job.mutable_command()->set_leaves_threads_unset(shape.per_node == 1 && !states_threads);
  return file;
}

Environment forwarded_environment() {
  Environment environment = current_environment();
  forget_resolver_choice(environment);
  std::erase_if(environment, [](const auto& variable) {
    return kLocalVariables.contains(variable.first) || variable.first.empty();
  });
  return environment;
}

v1::Launch launch_of(const LaunchFlags& flags, const Shape& shape) {
  v1::Launch launch;
  if (shape.most_nodes == 1) return launch;
  for (const char* name : {"rdzv-id", "rdzv-endpoint", "master-addr", "master-port"}) {
    if (flags.has(name)) *launch.mutable_key() += printable(fmt::format("--{}={} ", name, flags.get(name)));
  }
  // Without a rendezvous, torchrun numbers the nodes, and this one is 0 unless it says otherwise.
  launch.set_is_numbered(flags.has("node-rank") ||
                         !(flags.has("rdzv-id") || flags.has("rdzv-endpoint") || flags.has("rdzv-backend")));
  launch.set_launcher(printable(launch.is_numbered() ? flags.get("node-rank", "0") : host_name()));
  RunningChecksum environment;
  for (const auto& [name, value] : forwarded_environment())
    environment.add(fmt::format("{}={}\n", name, value));
  launch.set_environment_checksum(environment.value());
  return launch;
}

v1::JobStatus follow(Client& client, const std::string& id, Console& console) {
  v1::JobStatus last = follow_with_logs(client, id, std::bind_front(&Console::print, &console));
  console.finish();
  return last;
}

v1::JobStatus launch_here(const LaunchFlags& flags, const Shape& shape, JobFile& file, Console& console) {
  if (shape.least_nodes > 1) {
    throw InputError(
        "--nnodes {} needs a cluster: start 'tlcoord serve' and a tlworker on each node, and set "
        "TLCOORD_CONFIG",
        flags.get("nnodes"));
  }
  if (flags.has("detach"))
    throw InputError(
        "--detach needs a cluster: start 'tlcoord serve' and a tlworker, and set TLCOORD_CONFIG");
  v1::Job& job = file.job;
  leave_out_cluster_keys(job);
  // The job's id would not be unique here, since every local launch is job-1.
  if (job.command().run_id().empty()) job.mutable_command()->set_run_id(random_hex(2));
  if (job.resources().device() == v1::DEVICE_AUTO && job.resources().gpu_ids().empty()) {
    job.mutable_resources()->set_device(v1::DEVICE_CPU);
    job.mutable_command()->set_all_gpus(true);
  }
  log::start("tlcoord", log::Level::kError);
  PrivateCluster cluster(
      {Offer{.cpu_slots = shape.per_node * job.resources().threads_per_rank(), .shares_input = true}});
  return cluster.run(job, [&](Client& client, const std::string& id) { return follow(client, id, console); });
}

// The nodes of an uploaded job may lack this machine's Python. They then take the python3 of their worker's
// PATH.
void make_portable(const LaunchFlags& flags, v1::Job& job) {
  job.clear_caller();
  if (flags.has("no-python")) return;
  std::string& python = *job.mutable_command()->mutable_words(0);
  std::string& path = (*job.mutable_env())["PATH"];
  path = fmt::format("{}:{}", fs::path(python).parent_path().string(), path);
  python = fs::path(python).filename() == "python" ? "python3" : fs::path(python).filename();
}

v1::SubmitReply submit(Client& client, const LaunchFlags& flags, const v1::Launch& launch, JobFile& file) {
  v1::Caller& caller = *file.job.mutable_caller();
  caller.set_uid(geteuid());
  for (const auto& [name, value] : forwarded_environment()) {
    if (find_invalid_utf8(name + "=" + value) == std::string::npos) {
      (kAccountVariables.contains(name) ? caller.mutable_env() : file.job.mutable_env())
          ->insert({name, value});
    } else {
      show_notice(fmt::format("the variable {} is not UTF-8, so it is not forwarded", name));
    }
  }
  if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr)
    show_notice(
        "CUDA_VISIBLE_DEVICES is not forwarded, since workers deal out the GPUs; use --set "
        "resources.gpu_ids=[...]");
  if (file.job.has_upload()) make_portable(flags, file.job);
  Uploader(client, {&file.job}).upload(file.job);
  // As under torchrun, nodes may start in any order.
  return client.submit(file.job, !launch.key().empty(), launch);
}

v1::JobStatus attend(Client& client, Attendance& attendance, const v1::SubmitReply& reply, Console& console) {
  const std::string& id = reply.job();
  show_notice(
      reply.joined()
          ? fmt::format("joined {0}; its first launcher shows the output, as does 'tlcoord logs {0}'", id)
          : "submitted as " + id);
  client.outlast_outages([id] {
    show_notice(
        fmt::format("the coordinator does not answer. {0} runs on, and this launcher keeps trying; "
                    "'tlcoord wait {0}' follows it from anywhere",
                    id));
  });
  console.find_hosts_with([&client, id](int rank) {
    const v1::JobStatus status = client.status(id);
    return rank < status.ranks_size() ? status.ranks(rank).node() : "";
  });
  return attendance.attend(client, id, [&] {
    return reply.joined() ? client.watch(id, [](const v1::JobStatus& /*status*/) {})
                          : follow(client, id, console);
  });
}

}  // namespace

ExitStatus launch_command(const std::vector<std::string>& words) {
  const LaunchFlags flags(words);
  if (flags.has("help")) {
    show_result(LaunchFlags::help());
    return kExitOk;
  }
  std::optional<Attendance> attendance;
  std::optional<Client> client;
  if (const std::optional<fs::path> config = configured_client(flags.get("config"))) {
    attendance.emplace();
    client.emplace(read_access_file(*config));
  }
  const Shape shape = shape_of(flags, client ? std::optional(client->nodes()) : std::nullopt);
  JobFile file = job_of(flags, shape);
  Console console(flags, shape.per_node);
  if (!flags.needless().empty())
    show_notice(join(flags.needless(), ", ") +
                ": not needed, since the coordinator places, connects and watches the ranks");
  if (!file.notice.empty()) show_notice(file.notice);
  v1::JobStatus last;
  if (client) {
    const v1::SubmitReply reply = submit(*client, flags, launch_of(flags, shape), file);
    if (flags.has("detach")) {
      show_result(reply.job() + "\n");
      return kExitOk;
    }
    last = attend(*client, *attendance, reply, console);
  } else {
    last = launch_here(flags, shape, file, console);
  }
  return last.state() == v1::JOB_STATE_SUCCEEDED ? kExitOk : ProgressDisplay(stderr).finish(last);
}

}  // namespace tlcoord
