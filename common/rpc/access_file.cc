#include "common/rpc/access_file.h"

#include <openssl/pem.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "common/base/text.h"
#include "common/spec/section.h"

namespace tlcoord {
namespace {

constexpr int kVersion = 1;
constexpr const char* kSystemConfig = "/etc/tlcoord/client.yaml";

bool is_certificate(const std::string& pem) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> text(
      BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free);
  const std::unique_ptr<X509, decltype(&X509_free)> parsed(
      PEM_read_bio_X509(text.get(), nullptr, nullptr, nullptr), X509_free);
  return parsed != nullptr;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

fs::path user_config() {
  const std::string xdg = variable("XDG_CONFIG_HOME");
  return fs::path(xdg.empty() ? variable("HOME") + "/.config" : xdg) / "tlcoord/client.yaml";
}

Access parse(const YamlNode& document, const fs::path& path) {
  constexpr std::string_view kCure = "the file that 'tlcoord serve' wrote in its state folder";
  if (Field(document.find("version"), "version").integer(kVersion) != kVersion) {
    throw JobError("version", "this release reads version {} of this file; upgrade tlcoord", kVersion);
  }
  const Section file(Field(&document, ""), {"version", "address", "ca", "token"});
  Access access{HostPort::parse(file["address"].required(kCure).text(), place_of(document, "address")),
                file["ca"].required(kCure).text(), file["token"].required(kCure).text(), path};
  if (!is_certificate(access.ca))
    throw JobError("ca", "ca is not a PEM certificate; copy it again from {}", kCure);
  if (access.token.empty() ||
      !std::all_of(access.token.begin(), access.token.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    throw JobError("token", "token is empty or has stray characters; copy it again from {}", kCure);
  }
  return access;
}

}  // namespace

Access read_access_file(const fs::path& path) {
  const YamlNode document = load_yaml(path);
  try {
    return parse(document, path);
  } catch (const JobError& error) {
    throw_located(document, error);
  }
}

void reload_token(Access& access) {
  try {
    access.token = read_access_file(access.source).token;
  } catch (const InputError&) {
    return;  // it may be in the middle of being replaced
  }
}

std::string to_yaml(const Access& access) {
  const std::string address = access.address.to_string();
  return fmt::format("version: {}\naddress: {}\ntoken: {}\nca: |\n  {}\n", kVersion,
                     address.starts_with('[') ? '"' + address + '"' : address, access.token,
                     join(split(trim(access.ca), '\n'), "\n  "));
}

void write_access_file(const fs::path& path, const Access& access) {
  write_file_atomically(path, to_yaml(access), 0600);
}

std::optional<fs::path> configured_client(const std::string& flag) {
  if (!flag.empty()) return flag;
  if (std::string named = variable("TLCOORD_CONFIG"); !named.empty()) return named;
  for (const fs::path& path : {user_config(), fs::path(kSystemConfig)}) {
    if (is_visible(path)) return path;
  }
  return std::nullopt;
}

fs::path own_client_config(const std::string& flag) {
  const std::string named = flag.empty() ? variable("TLCOORD_CONFIG") : flag;
  return fs::absolute(named.empty() ? user_config() : fs::path(named));
}

fs::path find_client_config(const std::string& flag) {
  if (const std::optional<fs::path> path = configured_client(flag)) return *path;
  throw InputError(
      "no coordinator is configured; make a cluster with 'tlcoord up HOST...', pass --config "
      "STATE_DIR/client.yaml, set TLCOORD_CONFIG, or copy that "
      "file to {} or {}. 'tlcoord run JOB.yaml' needs no cluster",
      user_config().string(), kSystemConfig);
}

}  // namespace tlcoord
