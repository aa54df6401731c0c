#include "common/base/log.h"
#include "common/base/process.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/service/service_manager.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/web/website.h"

namespace tlcoord {

namespace {

constexpr const char* kNone = "none";

std::optional<int> limit_in(const char* flag, const std::string& text, int least) {
  if (text == kNone) return std::nullopt;
  const std::optional<int64_t> limit = parse_integer(text);
  if (!limit || *limit < least || *limit > INT32_MAX)
    throw InputError("{} is '{}'; give a whole number{}, or none", flag, text, least == 0 ? " from 0" : "");
  return limit;
}

void apply_settings(const Arguments& arguments, User& user) {
  if (!arguments.role.empty()) user.role = role_named(arguments.role).value();
  if (arguments.unix_user && arguments.unix_user->empty())
    throw InputError("--user is empty; give a Unix user's name, or none");
  if (arguments.unix_user) user.unix_user = *arguments.unix_user == kNone ? "" : *arguments.unix_user;
  if (arguments.max_gpus) user.max_gpus = limit_in("--max-gpus", *arguments.max_gpus, 0);
  if (arguments.max_priority)
    user.max_priority = limit_in("--max-priority", *arguments.max_priority, INT32_MIN);
}

}  // namespace

ExitStatus init_command(const Arguments& arguments) {
  const HostPort address = HostPort::parse(arguments.address, "--address");
  if (is_wildcard(address.host) || address.port == 0)
    throw InputError("--address is {}; give the name and port at which workers reach it", arguments.address);
  const fs::path folder = arguments.state_dir;
  const bool had_credentials = Credentials::exist_in(folder);
  make_folders(folder);
  Credentials(folder).pin(address);
  show(stdout, fmt::format("{} the credentials in {}; worker.yaml and client.yaml there lead to {}\n",
                           had_credentials ? "kept" : "made", folder.string(), address.to_string()));
  return kExitOk;
}

ExitStatus token_command(const Arguments& arguments) {
  if (arguments.state_dir.empty()) return remote_token_command(arguments);
  if (!Credentials::exist_in(arguments.state_dir))
    throw InputError("{} has no credentials; give the --state-dir of 'tlcoord serve'", arguments.state_dir);
  Credentials credentials(arguments.state_dir);
  if ((arguments.action == "list") != arguments.name.empty())
    throw InputError("'token {}' takes {} NAME", arguments.action, arguments.name.empty() ? "a" : "no");
  const bool has_settings =
      !arguments.role.empty() || arguments.unix_user || arguments.max_gpus || arguments.max_priority;
  if (!has_settings && arguments.action == "set")
    throw InputError("'token set' needs what to change: --role, --user, --max-gpus or --max-priority");
  if (has_settings && arguments.action != "create" && arguments.action != "set")
    throw InputError("--role, --user, --max-gpus and --max-priority go with 'token create' and 'token set'");

  if (arguments.action == "create") {
    User user{arguments.name};
    apply_settings(arguments, user);
    show_result(to_yaml(credentials.create(user)));
    if (user.role == UserRole::kClient && user.unix_user.empty())
      show_notice(
          "without --user, this token's jobs run as the workers' usual user, and can reach all that runs as "
          "that user");
  } else if (arguments.action == "set") {
    credentials.update(arguments.name, std::bind_front(apply_settings, arguments));
  } else if (arguments.action == "rotate") {
    show_result(to_yaml(credentials.rotate(arguments.name)));
  } else if (arguments.action == "revoke") {
    credentials.revoke(arguments.name);
  } else {
    const auto or_dash = [](const auto& limit) { return limit ? std::to_string(*limit) : "-"; };
    Rows rows = {{"NAME", "ROLE", "USER", "MAX GPUS", "MAX PRIORITY"}};
    for (const Token& token : credentials.tokens())
      rows.push_back({token.name, name_of(token.role), token.unix_user.empty() ? "-" : token.unix_user,
                      or_dash(token.max_gpus), or_dash(token.max_priority)});
    show_result(table(rows));
  }
  return kExitOk;
}

ExitStatus backup_command(const Arguments& arguments) {
  const fs::path state = fs::path(arguments.state_dir) / kStateFileName;
  if (!path_exists(state))
    throw InputError("{} has no {}; give the --state-dir of 'tlcoord serve'", arguments.state_dir,
                     kStateFileName);
  StateStore(state).back_up(arguments.output);
  show(stdout, fmt::format("wrote {}; to restore it, stop the coordinator and copy it to {}\n",
                           arguments.output, state.string()));
  return kExitOk;
}

ExitStatus serve_command(const Arguments& arguments) {
  log::start("tlcoord", log::Level::kInfo,
             arguments.log_format == "json" ? log::Format::kJson : log::Format::kText);
  const std::optional<HostPort> http = http_address(arguments);
  const std::optional<int64_t> log_limit = parse_size(arguments.log_limit);
  if (log_limit.value_or(0) < 8 << 20)
    throw InputError("--log-limit is '{}'; give a size of at least 8MiB", arguments.log_limit);
  const ServerOptions options{arguments.state_dir,
                              HostPort::parse(arguments.listen, "--listen"),
                              {parse_duration_flag("--heartbeat-interval", arguments.heartbeat_interval),
                               parse_duration_flag("--heartbeat-timeout", arguments.heartbeat_timeout)},
                              {parse_duration_flag("--retention", arguments.retention), *log_limit}};
  if (options.keeping.finished_jobs < std::chrono::seconds(1))
    throw InputError("--retention must be at least 1s");
  if (options.heartbeats.interval < Milliseconds(10) ||
      options.heartbeats.timeout < 2 * options.heartbeats.interval) {
    throw InputError(
        "--heartbeat-interval must be at least 10ms, and --heartbeat-timeout at least twice that; they are "
        "{} and {}",
        arguments.heartbeat_interval, arguments.heartbeat_timeout);
  }
  SignalQueue signals({SIGINT, SIGTERM});
  std::signal(SIGPIPE, SIG_IGN);
  Server server(options);
  std::optional<Website> website;
  if (http) log::info("the dashboard is at {}", website.emplace(server, *http).link());
  log::info("serving on {}; workers need {}, and clients {}", server.address().to_string(),
            (options.state_dir / "worker.yaml").string(), (options.state_dir / "client.yaml").string());
  ServiceManager::say_ready();
  for (ServiceManager manager; signals.next(manager.period()) == 0; manager.feed_watchdog())
    server.coordinator().probe();
  ServiceManager::say_stopping();
  log::info("stopping; running jobs carry on, and the next start adopts them");
  return kExitOk;
}

}  // namespace tlcoord
