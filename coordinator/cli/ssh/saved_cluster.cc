#include "coordinator/cli/ssh/saved_cluster.h"

#include "common/base/json.h"
#include "common/rpc/access_file.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;

fs::path path_beside(fs::path client_config) { return client_config.replace_extension(".hosts.json"); }

}  // namespace

SavedCluster SavedCluster::load(const std::string& flag) {
  SavedCluster cluster{own_client_config(flag)};
  const fs::path path = path_beside(cluster.client_config);
  if (!path_exists(path)) return cluster;
  const Json json = parse_json_object(read_text_file(path, 1 << 20), path.string());
  if (member(json, "version") != kVersion)
    throw InputError("{} has format version {}, and this release reads {}; upgrade tlcoord", path.string(),
                     member(json, "version").dump(), kVersion);
  try {
    cluster.hosts = json.at("hosts");
    cluster.options = {json.at("dir"), json.at("sudo")};
    cluster.address = json.at("address");
    cluster.listen = json.at("listen");
  } catch (const Json::exception& error) {
    throw InputError(
        "{} is damaged ({}); remove it, and run 'tlcoord up' with all hosts in their first order",
        path.string(), error.what());
  }
  return cluster;
}

SavedCluster SavedCluster::require(const std::string& flag, std::string_view what) {
  SavedCluster cluster = load(flag);
  if (cluster.hosts.empty())
    throw InputError("{}: 'tlcoord up' has made no cluster for {}", what, cluster.client_config.string());
  return cluster;
}

void SavedCluster::save() const {
  const OrderedJson json = {{"version", kVersion},       {"hosts", hosts},     {"dir", options.dir},
                            {"sudo", options.uses_sudo}, {"address", address}, {"listen", listen}};
  make_folders(client_config.parent_path());
  write_file_atomically(path_beside(client_config), json.dump(1) + "\n");
}

void SavedCluster::erase() const {
  fs::remove(client_config);
  fs::remove(path_beside(client_config));
}

std::vector<Host> SavedCluster::all_hosts() const {
  std::vector<Host> all;
  for (const std::string& destination : hosts) all.emplace_back(destination, options);
  return all;
}

}  // namespace tlcoord
