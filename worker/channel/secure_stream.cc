#include "worker/channel/secure_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <unistd.h>

#include <cstring>

#include <fcntl.h>
#include "common/base/frames.h"
#include "common/base/tcp_socket.h"

namespace tlcoord {
namespace {

constexpr timeval kSilenceLimit{.tv_sec = 5};
constexpr uint32_t kMaxMessageBytes = 4096;
constexpr int64_t kBlockBytes = 256 << 10;

void tune(int socket) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
  for (const int direction : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket, SOL_SOCKET, direction, &kSilenceLimit, sizeof kSilenceLimit);
}

SSL_CTX* tls_context() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = SSL_CTX_new(TLS_method());
    if (made == nullptr) throw Error("OpenSSL cannot start");
    SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_default_read_buffer_len(made, kBlockBytes);
    return made;
  }();
  return context;
}

}  // namespace

SecureStream::SecureStream(const HostPort& server, std::string name, const std::string& key,
                           const std::stop_token& abort)
    : name_(std::move(name)), key_of_([key](const std::string&) { return key; }) {
  TcpSocket socket(server);
  tune(socket.descriptor.get());
  own_socket_ = Descriptor(fcntl(socket.descriptor.get(), F_DUPFD_CLOEXEC, 0));
  on_abort_.emplace(abort, [this] { shutdown(own_socket_.get(), SHUT_RDWR); });
  if (abort.stop_requested()) throw Error("the connection was aborted");
  if (!socket.try_connect()) throw Error("{}", errno == EINPROGRESS ? "no answer in 5 s" : errno_text());
  shake_hands(own_socket_.get(), false);
}

SecureStream::SecureStream(int socket, KeyOf key_of) : key_of_(std::move(key_of)) {
  tune(socket);
  shake_hands(socket, true);
}

void SecureStream::shake_hands(int socket, bool is_server) {
  tls_.reset(SSL_new(tls_context()), SSL_free);
  SSL* tls = tls_.get();
  if (tls == nullptr || SSL_set_fd(tls, socket) != 1) throw Error("OpenSSL cannot make a connection");
  SSL_set_app_data(tls, this);
  // The client trusts no certificate and the server has none, so the handshake succeeds only with the
  // pre-shared key.
  if (!is_server) SSL_set_verify(tls, SSL_VERIFY_PEER, nullptr);
  static constexpr auto kGiveKey = [](SSL* asking, const char* name, unsigned char* key, unsigned key_size) {
    auto& self = *static_cast<SecureStream*>(SSL_get_app_data(asking));
    self.name_ = std::string(name);
    return static_cast<unsigned>(self.key_of_(self.name_).copy(reinterpret_cast<char*>(key), key_size));
  };
  SSL_set_psk_server_callback(tls, kGiveKey);
  SSL_set_psk_client_callback(tls, [](SSL* asking, const char*, char* name, unsigned name_size,
                                      unsigned char* key, unsigned key_size) {
    name[static_cast<SecureStream*>(SSL_get_app_data(asking))->name_.copy(name, name_size - 1)] = '\0';
    return kGiveKey(asking, name, key, key_size);
  });
  persist([&] { return is_server ? SSL_accept(tls) : SSL_connect(tls); });
}

void SecureStream::persist(const std::function<int()>& call) {
  do {
    errno = 0;
    ERR_clear_error();
    if (call() == 1) return;
  } while (errno == EINTR);
  if (errno == EAGAIN) throw Error("no answer in 5 s");
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw Error("{}", errno != 0 ? errno_text() : reason != nullptr ? reason : "the connection was closed");
}

void SecureStream::await_data() {
  pollfd readable{SSL_get_fd(tls_.get()), POLLIN, 0};
  if (SSL_has_pending(tls_.get()) == 0) TEMP_FAILURE_RETRY(poll(&readable, 1, -1));
}

void SecureStream::send(std::string_view bytes) {
  size_t sent = 0;
  persist([&] { return SSL_write_ex(tls_.get(), bytes.data(), bytes.size(), &sent); });
}

void SecureStream::receive(char* to, int64_t bytes) {
  for (size_t got = 0; bytes > 0; to += got, bytes -= static_cast<int64_t>(got))
    persist([&] { return SSL_read_ex(tls_.get(), to, bytes, &got); });
}

void SecureStream::send(const google::protobuf::MessageLite& message) {
  send(make_frame(message.SerializeAsString()));
}

void SecureStream::receive(google::protobuf::MessageLite& message) {
  uint32_t length = 0;
  receive(reinterpret_cast<char*>(&length), sizeof length);
  if (length > kMaxMessageBytes) throw Error("a message is over the limit of {} bytes", kMaxMessageBytes);
  std::string bytes(length, '\0');
  receive(bytes.data(), length);
  if (!message.ParseFromString(bytes)) throw Error("a message cannot be read");
}

void SecureStream::send(const File& from, Range part) {
  for (int64_t at = part.begin; at < part.end; at += kBlockBytes) {
    const int64_t wanted = std::min(kBlockBytes, part.end - at);
    const std::string block = from.read_at(at, wanted);
    if (std::ssize(block) < wanted) throw Error("{} has shrunk", from.path().string());
    send(block);
  }
}

}  // namespace tlcoord
