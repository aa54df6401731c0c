#pragma once

#include <optional>
#include <string>

#include "common/base/address.h"
#include "common/base/files.h"

namespace tlcoord {

// Every coordinator's certificate carries this name. The private authority is what identifies the
// cluster, so the coordinator can move to any address.
inline constexpr const char* kServerName = "tlcoord";

// client.yaml or worker.yaml: how to reach a coordinator and be let in.
struct Access {
  HostPort address;
  std::string ca;  // PEM
  std::string token;
  fs::path source;  // for messages
};

Access read_access_file(const fs::path& path);
// Takes a rotated token from the same file, if that can be read.
void reload_token(Access& access);

std::string to_yaml(const Access& access);
void write_access_file(const fs::path& path, const Access& access);

// `flag` if given, else $TLCOORD_CONFIG, else tlcoord/client.yaml in the user's config folder or in /etc.
fs::path find_client_config(const std::string& flag);
// Where this user's config is, or would be written. Never that in /etc.
fs::path own_client_config(const std::string& flag);
// As find_client_config, but nothing where that would throw.
std::optional<fs::path> configured_client(const std::string& flag);

}  // namespace tlcoord
