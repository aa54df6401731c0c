#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/rpc/access_file.h"
#include "coordinator/core/user.h"
#include "coordinator/server/certificates.h"

namespace tlcoord {

struct Token : User {
  std::string secret;
};
// In the order of UserRole.
inline const std::vector<std::string> kTokenRoles = {"client", "read-only", "worker", "admin"};
inline const std::string& name_of(UserRole role) { return kTokenRoles[static_cast<size_t>(role)]; }
std::optional<UserRole> role_named(const std::string& name);

// A cluster's secrets, in credentials.json in the state folder. `tlcoord token` changes that file beside a
// running coordinator, so every call sees its latest content. Safe from any thread.
class Credentials {
 public:
  // Makes them on first use.
  explicit Credentials(fs::path state_dir);
  static bool exist_in(const fs::path& state_dir);

  Certificate authority();
  std::vector<Token> tokens();
  std::optional<Token> identify(std::string_view secret);
  Quotas quotas();

  // Each returns what the token's holder needs.
  Access create(const User& user);
  Access rotate(const std::string& name);
  void revoke(const std::string& name);
  // Changes what a token allows, and keeps its secret.
  void update(const std::string& name, const std::function<void(User&)>& edit);

  // Writes client.yaml and worker.yaml where they are missing or the address has changed. Otherwise an
  // operator's edits to them stand. It also writes ca.pem, for browsers and Prometheus.
  void publish(const HostPort& address);
  // The same, and later addresses do not replace this one.
  void pin(const HostPort& address);

  // The secret of the read-only token in the dashboard's link. It is made on first use.
  std::string dashboard_secret();

 private:
  void refresh();
  void change(const std::function<void()>& edit);
  void write_access_files(const std::string& address);
  std::vector<Token>::iterator find(const std::string& name);
  Access access_with(const Token& token) const;

  fs::path folder_;
  std::mutex mutex_;
  std::string stamp_;  // of the file as it was read
  Certificate authority_;
  std::vector<Token> tokens_;
  std::string published_address_;
  bool is_pinned_ = false;
};

}  // namespace tlcoord
