#pragma once

#include <string>
#include <string_view>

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

// This machine's address on the route to `peer`, or "" if there is no route or no such name. Sends nothing to
// it.
std::string local_address_towards(const HostPort& peer);

// The network interface that has this IP address, or "".
std::string interface_with(const std::string& ip);

// Why this machine cannot listen on `address`, or "" if it can.
std::string listen_problem(const HostPort& address);

}  // namespace tlcoord
