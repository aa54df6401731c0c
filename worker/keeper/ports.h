#pragma once

#include <string>

#include "common/base/address.h"
#include "common/base/files.h"

namespace tlcoord {

// A port that nothing uses now. It lies below those that the kernel hands out, so only a program that asks
// for it by number can take it before its user does.
int find_free_port(const std::string& ip);

// A port that refuses connections for as long as this lives, which shows a peer that the address leads here.
class Beacon {
 public:
  explicit Beacon(const std::string& ip);
  int port() const { return port_; }

 private:
  Descriptor socket_;
  int port_ = 0;
};

// Why a Beacon at `address` cannot be reached, or "".
std::string reach_problem(const HostPort& address);

}  // namespace tlcoord
