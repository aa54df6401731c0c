#include "coordinator/web/website.h"

#include "common/base/host.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "coordinator/web/assets.h"
#include "coordinator/web/metrics.h"
#include "coordinator/web/views.h"

namespace tlcoord {
namespace {

constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

std::string_view value_of(const std::map<std::string, std::string>& values, const std::string& name) {
  const auto found = values.find(name);
  return found == values.end() ? std::string_view() : found->second;
}

// A browser sends a host's cookies to all its ports, so the name carries the port as the browser sees it.
std::string cookie_name(const HttpRequest& request) {
  const std::string_view host = value_of(request.headers, "host");
  return fmt::format("tlcoord-{}", parse_integer(host.substr(host.rfind(':') + 1)).value_or(0));
}

std::string secret_in(const HttpRequest& request) {
  constexpr std::string_view kScheme = "bearer ";
  if (const std::string_view given = value_of(request.headers, "authorization");
      to_lower(given).starts_with(kScheme))
    return std::string(given.substr(kScheme.size()));
  const std::string start = cookie_name(request) + "=";
  for (const std::string& cookie : split(value_of(request.headers, "cookie"), ';')) {
    if (trim(cookie).starts_with(start)) return std::string(trim(cookie).substr(start.size()));
  }
  return "";
}

int index_in(const HttpRequest& request, const std::string& name) {
  const int64_t value = parse_integer(value_of(request.query, name)).value_or(-1);
  if (value < 0 || value > INT32_MAX) throw InputError("give {} as a number from 0", name);
  return static_cast<int>(value);
}

HttpReply as_reply(const OrderedJson& json) {
  return {200, json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace), "application/json"};
}

HttpReply asset_at(std::string_view path) {
  const auto found = dashboard_assets().find(path == "/" ? "index.html" : path.substr(path.empty() ? 0 : 1));
  if (found == dashboard_assets().end()) return {404, "there is no such page\n"};
  const char* type = found->first.ends_with(".js")    ? "javascript"
                     : found->first.ends_with(".css") ? "css"
                                                      : "html";
  return {200,
          std::string(found->second),
          fmt::format("text/{}; charset=utf-8", type),
          {{"Content-Security-Policy", kPolicy}, {"Referrer-Policy", "no-referrer"}}};
}

std::string identity_for(Credentials& credentials, const HostPort& listen) {
  const Certificate own =
      make_server_certificate(credentials.authority(), is_wildcard(listen.host) ? host_name() : listen.host);
  return own.certificate + own.private_key;
}

}  // namespace

Website::Website(Server& server, const HostPort& listen)
    : coordinator_(server.coordinator()),
      credentials_(server.credentials()),
      secret_(credentials_.dashboard_secret()),
      monitor_(coordinator_),
      http_(listen, std::bind_front(&Website::answer, this), identity_for(credentials_, listen)) {}

HttpReply Website::answer(const HttpRequest& request) {
  if (request.path == "/healthz" || request.path == "/readyz") {
    coordinator_.probe();
    return {200, "ok\n"};
  }
  // The redirect removes the token from the address bar. Only a read-only token is put in a cookie, since a
  // client token can run code.
  const std::string_view secret = value_of(request.query, "token");
  if (const std::optional<Token> in_link = credentials_.identify(secret);
      request.path == "/" && in_link && in_link->role == UserRole::kReadOnly) {
    const std::string cookie = fmt::format("{}={}; HttpOnly; SameSite=Lax{}", cookie_name(request), secret,
                                           request.is_encrypted ? "; Secure" : "");
    return {.status = 303, .headers = {{"Location", "./"}, {"Set-Cookie", cookie}}};
  }
  const std::optional<Token> token = credentials_.identify(secret_in(request));
  if (!token || token->role == UserRole::kWorker) {
    return {.status = 401,
            .body =
                "This needs a token. Open the link that tlcoord printed as it started, or send the header "
                "'Authorization: Bearer TOKEN' with a read-only or client token.\n",
            .headers = {{"WWW-Authenticate", "Bearer"}}};
  }
  try {
    return serve(request, *token);
  } catch (const DeniedError& error) {
    return {403, printable(error.what()) + "\n"};
  } catch (const InputError& error) {
    return {404, printable(error.what()) + "\n"};
  }
}

HttpReply Website::serve(const HttpRequest& request, const User& user) {
  if (request.path == "/metrics")
    return {200, render_metrics(coordinator_, monitor_), "text/plain; version=0.0.4; charset=utf-8"};
  if (request.path == "/api/cluster") return as_reply(view_cluster(coordinator_));
  if (!request.path.starts_with("/api/")) return asset_at(request.path);
  const std::string job = coordinator_.read([&](const Cluster& cluster) {
    return cluster.job_for(user, Right::kRead, std::string(value_of(request.query, "job"))).id();
  });
  if (request.path == "/api/job") return as_reply(view_job(coordinator_, monitor_, job));
  if (request.path == "/api/run") return as_reply(view_run(coordinator_, monitor_, job));
  if (request.path == "/api/log")
    return as_reply(view_log(coordinator_, job, index_in(request, "attempt"), index_in(request, "rank")));
  return asset_at(request.path);
}

}  // namespace tlcoord
