#include "worker/engine/comm/gloo_backend.h"

#include <gloo/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <sched.h>

#include <algorithm>
#include <future>

#include <thread>
#include "worker/engine/comm/host_communicator.h"

namespace tlcoord {
namespace {

using TransportDevice = std::shared_ptr<gloo::transport::Device>;

// Gloo waits five times this for a connection. Peers are known to be ready by then: the store has their
// addresses.
constexpr Milliseconds kConnectTimeout{6000};
constexpr uint64_t kMessageSlot = 0;

// Gloo's own rendezvous takes a round trip for each peer, and its errors do not say which peer failed.
class MeshContext : public gloo::Context {
 public:
  MeshContext(const Endpoint& self, const TransportDevice& device, Store& store, const std::string& name,
              const std::vector<int>& members, int index)
      : gloo::Context(index, static_cast<int>(members.size())) {
    device_ = device;
    transportContext_ = device->createContext(rank, size);
    transportContext_->setTimeout(kConnectTimeout);
    setTimeout(self.timeout);

    const auto key = [&](int from, int to) {
      return fmt::format("{}/{}/{}", name, members[from], members[to]);
    };
    const std::string label = fmt::format("rank {} on {} ({})", self.rank, self.node, self.address);
    KeyValues puts;
    std::vector<std::string> wants;
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::vector<char> address = transportContext_->createPair(peer)->address().bytes();
      puts[key(rank, peer)] = label + '\n' + std::string(address.begin(), address.end());
      wants.push_back(key(peer, rank));
    }
    const KeyValues cards = store.exchange(puts, wants, self.timeout);
    const std::stop_callback wake(self.abort, [this] { closeConnections(); });
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const std::string& card = cards.at(key(peer, rank));
      const auto divide = std::find(card.begin(), card.end(), '\n');
      try {
        transportContext_->getPair(peer)->connect(std::vector<char>(divide + 1, card.end()));
      } catch (const std::exception& error) {
        throw_if_aborted(self.abort);
        throw PeerError(
            "{} cannot connect to {}; check the workers' --advertise addresses and any firewall: {}", label,
            std::string(card.begin(), divide), error.what());
      }
    }
  }
};

// Only waits on one's own buffers can be aborted, so Gloo's own collectives are not used.
class GlooCommunicator final : public HostCommunicator {
 public:
  GlooCommunicator(std::string name, std::shared_ptr<gloo::Context> context, const Endpoint& self)
      : HostCommunicator(std::move(name), context->rank, context->size, self.algorithm),
        context_(std::move(context)),
        abort_(self.abort) {}

  // Gloo takes up to 10 ms to close each connection, which the next attempt need not wait for.
  ~GlooCommunicator() override {
    if (!abort_.stop_requested()) return;
    // The thread has its own reference to the device, since ThreadSanitizer does not see libgloo drop one.
    const TransportDevice device = context_->getDevice();
    std::thread([device, context = std::move(context_)]() mutable { context.reset(); }).detach();
  }

 private:
  struct Posted {
    bool is_send;
    std::unique_ptr<gloo::transport::UnboundBuffer> buffer;
  };

  // Gloo reports a peer's death to the messages that are queued, but not to one that has begun to arrive. So
  // a large message's last byte goes apart, and is waited for first.
  void transfer(const std::vector<Message>& messages) override {
    throw_if_aborted(abort_);
    std::vector<Posted> posted;
    for (const Message& message : messages) {
      const int64_t bytes = message.tensor.bytes();
      const int64_t first_part = bytes > kSmallBytes ? bytes - 1 : bytes;
      posted.push_back(post(message, {0, first_part}));
      if (first_part < bytes) posted.push_back(post(message, {first_part, bytes}));
    }
    const std::stop_callback wake(abort_, [&] {
      for (const Posted& each : posted) {
        each.buffer->abortWaitSend();
        each.buffer->abortWaitRecv();
      }
    });
    const Milliseconds timeout = context_->getTimeout();
    for (auto each = posted.rbegin(); each != posted.rend(); ++each) {
      const bool is_done = each->is_send ? each->buffer->waitSend(timeout) : each->buffer->waitRecv(timeout);
      if (!is_done) throw_if_aborted(abort_);
    }
  }

  Posted post(const Message& message, Range bytes) const {
    Posted posted{message.is_send,
                  context_->createUnboundBuffer(message.tensor.data + bytes.begin, bytes.size())};
    if (message.is_send) {
      posted.buffer->send(message.peer, kMessageSlot);
    } else {
      posted.buffer->recv(message.peer, kMessageSlot);
    }
    return posted;
  }

  std::shared_ptr<gloo::Context> context_;
  std::stop_token abort_;
};

// Gloo's I/O thread spins while another thread holds a connection's lock. If it preempts that thread it
// spins for a whole time slice, which triples a step's time where ranks outnumber cores. So it is started
// from a thread that never preempts, and inherits that.
TransportDevice open_device(const Endpoint& self) {
  const auto open = [&] {
    const sched_param no_priority{};
    sched_setscheduler(0, SCHED_BATCH, &no_priority);
    return gloo::transport::tcp::CreateDevice(self.address.c_str());
  };
  try {
    return std::async(std::launch::async, open).get();
  } catch (const std::exception& error) {
    throw InputError("cannot listen on {}, the address of node {}; check its worker's --advertise: {}",
                     self.address, self.node, error.what());
  }
}

}  // namespace

Connect gloo_backend(const Endpoint& self, Store& store) {
  return [self, &store, device = TransportDevice()](
             const std::string& name, const std::vector<int>& members,
             Communicator* /*parent*/) mutable -> std::unique_ptr<Communicator> {
    if (members.size() == 1) return std::make_unique<Alone>();
    if (!device) device = open_device(self);
    return std::make_unique<GlooCommunicator>(
        name, std::make_shared<MeshContext>(self, device, store, name, members, place_of(self.rank, members)),
        self);
  };
}

}  // namespace tlcoord
