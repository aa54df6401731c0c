#pragma once

#include <string>

namespace tlcoord {

// Both in PEM.
struct Certificate {
  std::string certificate;
  std::string private_key;
};

Certificate make_authority();

// For the fixed server name, for this machine's loopback names, and for `host`.
Certificate make_server_certificate(const Certificate& authority, const std::string& host);

}  // namespace tlcoord
