#include "common/base/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <array>
#include <memory>

#include "common/base/units.h"

namespace tlcoord {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList resolve(const HostPort& address, int socket_type) {
  addrinfo hints{};
  hints.ai_socktype = socket_type;
  addrinfo* found = nullptr;
  const int status = getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {status == 0 ? found : nullptr, freeaddrinfo};
}

std::string local_address_of(const Descriptor& socket) {
  sockaddr_storage storage{};
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof storage;
  std::array<char, NI_MAXHOST> text{};
  if (getsockname(socket.get(), local, &length) != 0) return "";
  return getnameinfo(local, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0 ? text.data()
                                                                                               : "";
}

Descriptor try_to_listen(const addrinfo& at, int& port) {
  Descriptor listener(socket(at.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int on = 1;
  const int off = 0;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  auto* inet = reinterpret_cast<sockaddr_in*>(at.ai_addr);  // IPv6 has its port in the same place
  inet->sin_port = htons(port);
  socklen_t length = at.ai_addrlen;
  if (bind(listener.get(), at.ai_addr, length) != 0 || listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), at.ai_addr, &length) != 0)
    return Descriptor();
  port = ntohs(inet->sin_port);
  return listener;
}

}  // namespace

HostPort HostPort::parse(std::string_view text, std::string_view source) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const int64_t port =
      colon == std::string_view::npos ? -1 : parse_integer(text.substr(colon + 1)).value_or(-1);
  if (host.empty() || host.find_first_of("/, ") != std::string_view::npos || port < 0 || port > 65535) {
    throw InputError("{}: '{}' is not HOST:PORT, such as 127.0.0.1:7420", source, text);
  }
  return {std::string(host), static_cast<int>(port)};
}

std::string HostPort::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool is_ip_address(const std::string& text) {
  in6_addr parsed{};
  return inet_pton(AF_INET, text.c_str(), &parsed) == 1 || inet_pton(AF_INET6, text.c_str(), &parsed) == 1;
}

bool is_wildcard(std::string_view ip) { return ip == "0.0.0.0" || ip == "::"; }

std::string local_address_towards(const HostPort& peer) {
  const AddressList candidates = resolve(peer, SOCK_DGRAM);
  // Peers must agree on a family, and a name often has both.
  for (const int family : {AF_INET, AF_INET6}) {
    for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
      if (at->ai_family != family) continue;
      const Descriptor probe(socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
      if (connect(probe.get(), at->ai_addr, at->ai_addrlen) == 0) return local_address_of(probe);
    }
  }
  return "";
}

std::string interface_with(const std::string& ip) {
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return "";
  std::string name;
  for (const ifaddrs* at = interfaces; at != nullptr && name.empty(); at = at->ifa_next) {
    std::array<char, NI_MAXHOST> host{};
    if (at->ifa_addr != nullptr &&
        getnameinfo(at->ifa_addr, sizeof(sockaddr_in6), host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        ip == host.data())
      name = at->ifa_name;
  }
  freeifaddrs(interfaces);
  return name;
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || (is_ip_address(host) && host.starts_with("127."));
}

std::vector<Descriptor> listen_on(HostPort& address) {
  std::vector<Descriptor> listeners;
  for (const std::string& host : {is_wildcard(address.host) ? "::" : address.host, address.host}) {
    const AddressList candidates = resolve({host, address.port}, SOCK_STREAM);
    for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
      Descriptor listener = try_to_listen(*at, address.port);
      if (listener.is_open()) listeners.push_back(std::move(listener));
    }
    if (!listeners.empty()) break;  // else this machine may lack IPv6
  }
  return listeners;
}

void defer_silent_connections(const Descriptor& listener) {
  const int seconds = 30;
  setsockopt(listener.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds);
}

std::string listen_problem(const HostPort& address) {
  const AddressList candidates = resolve(address, SOCK_STREAM);
  std::string problem = "the name does not resolve";
  for (const addrinfo* at = candidates.get(); at != nullptr; at = at->ai_next) {
    const Descriptor probe(socket(at->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const int on = 1;
    setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(probe.get(), at->ai_addr, at->ai_addrlen) == 0) return "";
    problem = errno_text();
  }
  return problem;
}

}  // namespace tlcoord
