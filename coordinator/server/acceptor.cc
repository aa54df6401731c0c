#include "coordinator/server/acceptor.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include "common/base/time.h"

namespace tlcoord {
namespace {

constexpr int kSpareDescriptors = 64;
constexpr Milliseconds kPauseAfterFailure{10};

}  // namespace

Acceptor::Acceptor(HostPort address) : address_(std::move(address)), listeners_(listen_on(address_)) {
  if (listeners_.empty())
    throw InputError("cannot listen on {}: {}; choose another --listen", address_.to_string(),
                     listen_problem(address_));
  for (const Descriptor& listener : listeners_) defer_silent_connections(listener);
}

void Acceptor::start(Handler handler) {
  thread_ = std::jthread([this, handler = std::move(handler)](const std::stop_token& stop) {
    accept_connections(stop, handler);
  });
}

void Acceptor::accept_connections(const std::stop_token& stop, const Handler& handler) const {
  const std::stop_callback wake(stop, [this] { shutdown(listeners_.front().get(), SHUT_RDWR); });
  std::vector<pollfd> interests;
  interests.reserve(listeners_.size());
  for (const Descriptor& listener : listeners_) interests.push_back({listener.get(), POLLIN, 0});
  while (poll(interests.data(), interests.size(), -1), !stop.stop_requested()) {
    for (const pollfd& interest : interests) {
      const int connection = accept4(interest.fd, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
      if (connection < 0) {
        if (errno != EAGAIN) std::this_thread::sleep_for(kPauseAfterFailure);
      } else if (connection >=
                 sysconf(_SC_OPEN_MAX) - kSpareDescriptors) {  // the kernel gives the lowest free one
        close(connection);
      } else {
        const int on = 1;
        setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        handler(interest.fd, connection);
      }
    }
  }
}

}  // namespace tlcoord
