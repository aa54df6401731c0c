#pragma once

#include <string>

#include "common/base/address.h"
#include "common/base/files.h"
#include "coordinator/server/certificates.h"

namespace tlcoord {

// A cluster's secrets, in credentials.json in the state folder.
class Credentials {
 public:
  // Makes them on first use.
  explicit Credentials(fs::path state_dir);

  const Certificate& authority() const { return authority_; }
  const std::string& client_token() const { return client_token_; }
  const std::string& worker_token() const { return worker_token_; }

  // Writes client.yaml and worker.yaml where they are missing or the address has changed. Otherwise an
  // operator's edits to them stand.
  void publish(const HostPort& address);

 private:
  void save() const;

  fs::path folder_;
  Certificate authority_;
  std::string client_token_;
  std::string worker_token_;
  std::string published_address_;
};

}  // namespace tlcoord
