#include "common/service/http_server.h"

#include <httplib.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <semaphore>

#include "common/base/host.h"
#include "common/base/text.h"
#include "common/base/time.h"

namespace tlcoord {
namespace {

constexpr size_t kThreads = 16;
constexpr int kMaxConnections = 512;
constexpr size_t kMaxRequestBytes = 8 << 10;
constexpr Milliseconds kTimeForRequest{3000};
constexpr Milliseconds kTimeForReply{30'000};
constexpr int kStopPollMs = 100;
constexpr char kTlsHandshake = 22;  // a first byte that no plain request has

using TlsContext = std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)>;

TlsContext make_tls_context(const std::string& identity) {
  TlsContext context(identity.empty() ? nullptr : SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (identity.empty()) return context;
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(BIO_new_mem_buf(identity.c_str(), -1), BIO_free);
  const std::unique_ptr<X509, decltype(&X509_free)> certificate(
      PEM_read_bio_X509(pem.get(), nullptr, nullptr, nullptr), X509_free);
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(pem.get(), nullptr, nullptr, nullptr), EVP_PKEY_free);
  if (!context || SSL_CTX_use_cert_and_key(context.get(), certificate.get(), key.get(), nullptr, 1) != 1)
    throw Error("OpenSSL refuses the certificate for --http");
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  return context;
}

// Of the connection that this thread serves. Its time runs while it waits for a thread, so that idle ones,
// however many, hold up a health check only once.
thread_local Time accepted_at;
thread_local bool is_encrypted = false;

class ConnectionQueue final : public httplib::TaskQueue {
 public:
  void enqueue(std::function<void()> serve) override {
    room_.acquire();
    pool_.enqueue([this, serve = std::move(serve), now = Clock::now()] {
      accepted_at = now;
      serve();
      room_.release();
    });
  }
  void shutdown() override { pool_.shutdown(); }

 private:
  std::counting_semaphore<> room_{kMaxConnections};
  httplib::ThreadPool pool_{kThreads};
};

// The library's own stream bounds each read, but neither a request's size nor its time in all. This also
// reads no further than a header's end, so that no body is ever taken in.
class Connection final : public httplib::Stream {
 public:
  Connection(socket_t socket, SSL_CTX* tls_context, std::function<bool()> is_wanted)
      : socket_(socket), is_wanted_(std::move(is_wanted)) {
    char first = 0;
    is_encrypted = tls_context != nullptr && await(POLLIN, kTimeForRequest) &&
                   recv(socket, &first, 1, MSG_PEEK | MSG_DONTWAIT) == 1 && first == kTlsHandshake;
    if (!is_encrypted) return;
    fcntl(socket, F_SETFL, O_NONBLOCK);
    tls_.reset(SSL_new(tls_context));
    SSL_set_fd(tls_.get(), socket);
    SSL_set_accept_state(tls_.get());
  }

  // Returns whether a whole header came within the limits.
  bool receive_header() {
    std::array<char, kMaxRequestBytes> buffer;
    while (header_.find("\r\n\r\n") == std::string::npos) {
      if (header_.size() == buffer.size()) return false;
      const ssize_t count = receive(buffer.data(), buffer.size() - header_.size());
      if (count <= 0) return false;
      header_.append(buffer.data(), count);
    }
    // Parts of replies are not offered, and the library parses this line with a pattern that recurses.
    for (size_t at = 0; (at = to_lower(header_).find("\nrange:")) != std::string::npos;)
      header_.erase(at, header_.find('\n', at + 1) - at);
    return true;
  }
  bool is_too_long() const { return header_.size() == kMaxRequestBytes; }

  bool is_readable() const override { return read_ < header_.size(); }
  bool is_writable() const override { return await(POLLOUT, kTimeForReply); }
  ssize_t read(char* data, size_t size) override {
    const size_t count = header_.copy(data, size, read_);
    read_ += count;
    return static_cast<ssize_t>(count);
  }
  ssize_t write(const char* data, size_t size) override {
    if (tls_)
      return with_tls(kTimeForReply, [&] { return SSL_write(tls_.get(), data, static_cast<int>(size)); });
    return is_writable() ? send(socket(), data, size, MSG_DONTWAIT | MSG_NOSIGNAL) : -1;
  }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return socket_.get(); }

 private:
  ssize_t receive(char* data, size_t size) {
    if (tls_)
      return with_tls(kTimeForRequest, [&] { return SSL_read(tls_.get(), data, static_cast<int>(size)); });
    return await(POLLIN, kTimeForRequest) ? recv(socket(), data, size, MSG_DONTWAIT) : -1;
  }

  ssize_t with_tls(Milliseconds limit, const std::function<int()>& transfer) const {
    while (true) {
      ERR_clear_error();
      const int count = transfer();
      const int need = SSL_get_error(tls_.get(), count);
      if (need != SSL_ERROR_WANT_READ && need != SSL_ERROR_WANT_WRITE) return count > 0 ? count : -1;
      if (!await(need == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT, limit)) return -1;
    }
  }

  bool await(short event, Milliseconds limit) const {
    for (pollfd interest{socket(), event, 0}; is_wanted_();) {
      const bool is_late = Clock::now() - accepted_at >= limit;
      if (poll(&interest, 1, is_late ? 0 : kStopPollMs) > 0) return true;
      if (is_late) break;
    }
    return false;
  }

  Descriptor socket_;
  std::function<bool()> is_wanted_;
  std::unique_ptr<SSL, decltype(&SSL_free)> tls_{nullptr, SSL_free};
  std::string header_;
  size_t read_ = 0;
};

HttpReply answer(const httplib::Request& request, const HttpServer::Handler& handler) {
  if (request.method != "GET" && request.method != "HEAD")
    return {.status = 405, .body = "this server is read-only\n", .headers = {{"Allow", "GET, HEAD"}}};
  HttpRequest plain{request.path, {request.params.begin(), request.params.end()}, {}, is_encrypted};
  for (const auto& [name, value] : request.headers) plain.headers.emplace(to_lower(name), value);
  try {
    return handler(plain);
  } catch (const std::exception& error) {
    return {500, printable(error.what()) + "\n"};
  }
}

}  // namespace

class HttpServer::Listener final : public httplib::Server {
 public:
  Listener(HttpServer::Handler handler, const std::string& identity)
      : tls_context_(make_tls_context(identity)) {
    new_task_queue = [] { return new ConnectionQueue; };
    set_tcp_nodelay(true);
    // The library's default would let a second server share the port.
    set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    set_default_headers({{"Cache-Control", "no-store"}, {"X-Content-Type-Options", "nosniff"}});
    set_pre_routing_handler([handler = std::move(handler)](const auto& request, httplib::Response& response) {
      const HttpReply reply = answer(request, handler);
      response.status = reply.status;
      response.set_content(reply.body, reply.type.c_str());
      response.headers.insert(reply.headers.begin(), reply.headers.end());
      return HandlerResponse::Handled;
    });
  }

  ~Listener() override {
    stop();
    if (thread_.joinable()) thread_.join();
  }

  void start() {
    ::listen(svr_sock_, SOMAXCONN);  // the library's backlog is 5
    thread_ = std::thread([this] { listen_after_bind(); });
    while (!is_running()) std::this_thread::yield();  // an earlier stop would be lost
  }

 private:
  // One request a connection, so that idle browsers hold no thread.
  bool process_and_close_socket(socket_t socket) override {
    Connection connection(socket, tls_context_.get(), [this] { return svr_sock_ != INVALID_SOCKET; });
    if (!connection.receive_header()) {
      constexpr std::string_view kTooLong =
          "HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
      if (connection.is_too_long()) connection.write(kTooLong.data(), kTooLong.size());
      return false;
    }
    bool is_closed = false;
    return process_request(connection, true, is_closed, [](httplib::Request& request) {
      // Brotli at the library's setting takes a second for a megabyte.
      const bool takes_gzip = request.get_header_value("Accept-Encoding").find("gzip") != std::string::npos;
      request.headers.erase("Accept-Encoding");
      if (takes_gzip) request.headers.emplace("Accept-Encoding", "gzip");
    });
  }

  TlsContext tls_context_;
  std::thread thread_;
};

HttpServer::HttpServer(const HostPort& listen, Handler handler, const std::string& identity)
    : listener_(std::make_unique<Listener>(std::move(handler), identity)) {
  HostPort address{is_wildcard(listen.host) ? host_name() : listen.host, listen.port};
  if (listen.port == 0) address.port = listener_->bind_to_any_port(listen.host);
  if (listen.port == 0 ? address.port < 0 : !listener_->bind_to_port(listen.host, listen.port)) {
    throw InputError("cannot listen on {}: {}; choose another --http", listen.to_string(),
                     listen_problem(listen));
  }
  url_ = (identity.empty() || is_loopback(listen.host) ? "http://" : "https://") + address.to_string();
  listener_->start();
}

HttpServer::~HttpServer() = default;

}  // namespace tlcoord
