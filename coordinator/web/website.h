#pragma once

#include "common/service/http_server.h"
#include "coordinator/server/server.h"
#include "coordinator/web/monitor.h"

namespace tlcoord {

// What --http serves: health, metrics and the dashboard. It changes nothing in the cluster.
class Website {
 public:
  Website(Server& server, const HostPort& listen);

  // It logs in with a read-only token.
  std::string link() const { return fmt::format("{}/?token={}", http_.url(), secret_); }

 private:
  HttpReply answer(const HttpRequest& request);

  HttpReply serve(const HttpRequest& request, const User& user);

  Coordinator& coordinator_;
  Credentials& credentials_;
  std::string secret_;
  Monitor monitor_;
  HttpServer http_;
};

}  // namespace tlcoord
