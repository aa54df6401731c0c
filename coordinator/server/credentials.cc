#include "coordinator/server/credentials.h"

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/rpc/access_file.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;
constexpr int kTokenWords = 4;  // 256 bits
constexpr const char* kFileName = "credentials.json";

}  // namespace

Credentials::Credentials(fs::path state_dir) : folder_(std::move(state_dir)) {
  const std::string path = folder_ / kFileName;
  if (!path_exists(path)) {
    authority_ = make_authority();
    client_token_ = "tlc_" + random_hex(kTokenWords);
    worker_token_ = "tlw_" + random_hex(kTokenWords);
    save();
    return;
  }
  const Json json = parse_json_object(read_text_file(path, 1 << 20), path);
  if (member(json, "version") != kVersion) {
    throw InputError("{} has format version {}, and this release reads up to {}; upgrade tlcoord", path,
                     member(json, "version").dump(), kVersion);
  }
  const auto text = [&](const char* key) -> std::string {
    const Json& value = member(json, key);
    if (!value.is_string() || value == "")
      throw InputError("{}: {} is missing; restore the file, or remove it to make new credentials", path,
                       key);
    return value;
  };
  authority_ = {text("authority_certificate"), text("authority_key")};
  client_token_ = text("client_token");
  worker_token_ = text("worker_token");
  if (member(json, "published_address").is_string()) published_address_ = json["published_address"];
}

void Credentials::publish(const HostPort& address) {
  const bool has_moved = address.to_string() != published_address_;
  for (const auto& [name, token] :
       {std::pair{"worker.yaml", worker_token_}, {"client.yaml", client_token_}}) {
    if (has_moved || !path_exists(folder_ / name))
      write_access_file(folder_ / name, {address, authority_.certificate, token});
  }
  published_address_ = address.to_string();
  if (has_moved) save();
}

void Credentials::save() const {
  const OrderedJson json = {{"version", kVersion},
                            {"authority_certificate", authority_.certificate},
                            {"authority_key", authority_.private_key},
                            {"client_token", client_token_},
                            {"worker_token", worker_token_},
                            {"published_address", published_address_}};
  write_file_atomically(folder_ / kFileName, json.dump(1) + "\n", 0600);
}

}  // namespace tlcoord
