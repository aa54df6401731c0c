#include "worker/daemon/snapshot_server.h"

#include "common/base/time.h"
#include "worker/channel/link_check.h"
#include "worker/channel/secure_stream.h"

namespace tlcoord {
namespace {

constexpr size_t kMaxConnections = 1024;
constexpr int kMaxHandshakes = 64;
constexpr double kSecondsForHandshake = 1;  // while others wait
constexpr int64_t kBlockBytes = 256 << 10;

SharedFile file_for(const v1::SnapshotRequest& request, const std::string& job, SnapshotStore& store) {
  if (request.shard().attempt().job() != job) throw Error("that key is another job's");
  if (request.is_copy()) return store.begin_copy(request.shard());
  SharedFile file = store.find(request.shard());
  if (!file || request.begin() < 0 || request.end() > file->size())
    throw Error("it does not have step {}", request.shard().step());
  return file;
}

void answer(const v1::SnapshotRequest& request, SecureStream& stream, SnapshotStore& store) {
  if (request.is_echo()) return echo(request, stream);
  v1::SnapshotReply reply;
  SharedFile file;
  try {
    file = file_for(request, stream.name(), store);
  } catch (const Error& error) {
    reply.set_refusal(error.what());
  }
  stream.send(reply);
  if (!file) return;
  if (!request.is_copy()) return stream.send(*file, {request.begin(), request.end()});

  const int64_t bytes = request.shard().bytes();
  std::string block;
  for (int64_t at = 0; at < bytes; at += kBlockBytes) {
    block.resize(std::min(kBlockBytes, bytes - at));
    stream.receive(block.data(), std::ssize(block));
    file->write_at(at, block);
  }
  file->truncate(bytes);
  store.label(request.shard());
  stream.send(reply);
}

}  // namespace

SnapshotServer::SnapshotServer(const std::string& ip, SnapshotStore& store)
    : store_(store), listener_({ip, 0}) {
  if (!listener_.try_bind() || listen(listener_.descriptor.get(), SOMAXCONN) != 0)
    throw InputError("cannot listen on {}: {}; check --advertise", ip, errno_text());
  defer_silent_connections(listener_.descriptor);
  acceptor_ = std::jthread([this](const std::stop_token& stop) { accept_connections(stop); });
}

SnapshotServer::~SnapshotServer() {
  acceptor_.request_stop();
  shutdown(listener_.descriptor.get(), SHUT_RDWR);
}

void SnapshotServer::serve(Connection& connection) {
  try {
    SecureStream stream(connection.socket.get(), [&](const std::string& job) { return store_.key_of(job); });
    connection.has_key = true;
    for (v1::SnapshotRequest request;; answer(request, stream, store_)) {
      stream.await_data();
      stream.receive(request);
    }
  } catch (const Error&) {
    shutdown(connection.socket.get(),
             SHUT_RDWR);  // every connection ends so, and the client reports what matters
  }
  connection.has_ended = true;
}

// Returns whether another handshake may begin. Limiting them bounds the threads that unauthenticated callers
// can occupy.
bool SnapshotServer::limit_handshakes(std::list<Connection>& connections) {
  connections.remove_if([](const Connection& connection) { return connection.has_ended.load(); });
  if (std::ranges::count_if(connections, [](const Connection& each) { return !each.has_key; }) <
      kMaxHandshakes)
    return true;
  for (const Connection& connection : connections) {
    if (!connection.has_key && seconds_since(connection.accepted_at) > kSecondsForHandshake)
      shutdown(connection.socket.get(), SHUT_RDWR);
  }
  return false;
}

void SnapshotServer::accept_connections(const std::stop_token& stop) {
  std::list<Connection> connections;
  while (!stop.stop_requested()) {
    Descriptor socket(limit_handshakes(connections)
                          ? accept4(listener_.descriptor.get(), nullptr, nullptr, SOCK_CLOEXEC)
                          : -1);
    if (!socket.is_open()) std::this_thread::sleep_for(Milliseconds(1));  // as when descriptors run out
    if (!socket.is_open() || connections.size() >= kMaxConnections) continue;
    Connection& connection = connections.emplace_back();
    connection.socket = std::move(socket);
    connection.thread = std::jthread([this, &connection] { serve(connection); });
  }
  for (const Connection& connection : connections) shutdown(connection.socket.get(), SHUT_RDWR);
}

}  // namespace tlcoord
