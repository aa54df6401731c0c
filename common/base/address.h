#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"

namespace tlcoord {

struct HostPort {
  std::string host;  // an IPv6 address has no brackets here
  int port = 0;

  // Takes "host:port" or "[v6]:port". `source` starts the error.
  static HostPort parse(std::string_view text, std::string_view source);
  std::string to_string() const;
};

bool is_ip_address(const std::string& text);
bool is_wildcard(std::string_view ip);
bool is_loopback(const std::string& host);

// This machine's address on the route to `peer`, or "" if there is no route or no such name. Sends nothing to
// it.
std::string local_address_towards(const HostPort& peer);

// The network interface that has this IP address, or "".
std::string interface_with(const std::string& ip);

// A non-blocking listening socket for each address of the host; a wildcard takes IPv4 and IPv6. Port 0
// becomes a free one. Returns none if it cannot listen, and `listen_problem` then says why.
std::vector<Descriptor> listen_on(HostPort& address);

// Has the kernel hold back connections that have sent nothing, which then cost no descriptor or thread.
void defer_silent_connections(const Descriptor& listener);

// Why this machine cannot listen on `address`, or "" if it can.
std::string listen_problem(const HostPort& address);

}  // namespace tlcoord
