#include "coordinator/server/port_probes.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>
#include <algorithm>
#include <cerrno>

#include "common/base/error.h"
#include "common/base/tcp_socket.h"
#include "common/base/time.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kPatience{250};

struct Connection {
  Descriptor socket;
  int error = 0;
};

Connection begin_connecting(const std::string& address) {
  try {
    TcpSocket socket(HostPort::parse(address, "its address"), SOCK_NONBLOCK);
    const int error = socket.try_connect() ? 0 : errno;
    return {std::move(socket.descriptor), error};
  } catch (const Error&) {
    return {Descriptor(), EINVAL};  // a worker that reports a bad address must not stop the coordinator
  }
}

PortState state_after(int error) {
  if (error == 0) return PortState::kOpen;
  return error == ECONNREFUSED ? PortState::kRefusing : PortState::kSilent;
}

int finish_connecting(const Connection& connection, Time deadline) {
  if (connection.error != EINPROGRESS) return connection.error;
  pollfd entry{connection.socket.get(), POLLOUT, 0};
  const int64_t left = std::chrono::ceil<Milliseconds>(deadline - Clock::now()).count();
  if (TEMP_FAILURE_RETRY(poll(&entry, 1, static_cast<int>(std::max<int64_t>(0, left)))) <= 0)
    return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(entry.fd, SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

std::vector<PortState> probe_all(const std::vector<PortProbe>& probes) {
  std::vector<Connection> connections;
  for (const PortProbe& probe : probes) connections.push_back(begin_connecting(probe.address));
  const Time deadline = Clock::now() + kPatience;
  std::vector<PortState> states;
  for (const Connection& connection : connections)
    states.push_back(state_after(finish_connecting(connection, deadline)));
  return states;
}

}  // namespace tlcoord
