#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "common/base/address.h"

namespace tlcoord {

struct HttpRequest {
  std::string path;
  std::map<std::string, std::string> query;
  std::map<std::string, std::string> headers;  // by lower-case name
  bool is_encrypted = false;
};

struct HttpReply {
  int status = 200;
  std::string body;
  std::string type = "text/plain; charset=utf-8";
  std::map<std::string, std::string> headers;
};

// Answers GET and HEAD on threads of its own, for as long as it lives. A request has 8 KiB and 3 seconds.
class HttpServer {
 public:
  using Handler = std::function<HttpReply(const HttpRequest&)>;

  // Throws an InputError, which names --http, if it cannot listen there. Port 0 takes a free one.
  // With `identity`, a certificate and its key in PEM, the port also speaks TLS.
  HttpServer(const HostPort& listen, Handler handler, const std::string& identity = "");
  ~HttpServer();

  // Such as "http://127.0.0.1:7421", with the host's name for a wildcard. Beyond loopback it is https, if it
  // can be.
  const std::string& url() const { return url_; }

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
  std::string url_;
};

}  // namespace tlcoord
