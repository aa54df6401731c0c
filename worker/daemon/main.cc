// tlworker: the daemon on each node.

#include <sysexits.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "common/rpc/resolver.h"
#include "worker/daemon/daemon.h"

namespace tlcoord {
namespace {

constexpr const char* kExamples = R"(Examples:
  tlworker --config worker.yaml --state-dir /var/lib/tlworker
  tlworker --config worker.yaml --state-dir state --advertise 10.0.0.7 --http 0.0.0.0:7422)";

// Flags that are kept as text here, and converted after parsing.
struct Flags {
  std::string config;
  std::string state_dir;
  std::string orphan_timeout = "10m";
  std::optional<std::string> linger;
  std::string run_as;
  std::string snapshot_memory = std::to_string(usable_memory_bytes() / 2);
  std::string spare_memory = std::to_string(usable_memory_bytes() / 4);
  std::optional<std::string> http;
  std::string log_format = "text";
};

void declare(CLI::App& app, Flags& flags, DaemonOptions& options) {
  app.footer(kExamples);
  app.set_version_flag("--version", "tlworker " TLCOORD_VERSION);
  app.add_option("--config", flags.config, "The worker.yaml from the coordinator's state folder")
      ->type_name("FILE")
      ->required();
  app.add_option("--state-dir", flags.state_dir, "A folder of this worker's own")
      ->type_name("DIR")
      ->required();
  app.add_option("--name", options.name, "The node's name, unique in the cluster")
      ->type_name("NAME")
      ->capture_default_str();
  app.add_option("--advertise", options.advertise,
                 "Where other nodes reach this one (default: the address on the route to the coordinator)")
      ->type_name("IP");
  app.add_option("--cpu-slots", options.cpu_slots, "How many threads of ranks to take")
      ->type_name("N")
      ->capture_default_str();
  app.add_option("--orphan-timeout", flags.orphan_timeout,
                 "How long ranks run on without a coordinator before they save and stop")
      ->type_name("TIME")
      ->capture_default_str();
  app.add_option("--linger", flags.linger,
                 "How long to wait, on a stop, until the coordinator has the ranks' ends and logs. "
                 "For a state folder that is then lost")
      ->type_name("TIME");
  app.add_option("--run-as", flags.run_as,
                 "The user that ranks run as, so that they cannot read this worker's token")
      ->type_name("USER");
  app.add_option("--snapshot-memory", flags.snapshot_memory,
                 "The most memory that jobs' snapshots may take (default: half of the node's)")
      ->type_name("SIZE");
  app.add_option(
         "--spare-memory", flags.spare_memory,
         "The most memory for the spares that wait for warm restarts (default: a quarter of the node's)")
      ->type_name("SIZE");
  app.add_option("--work-dir", options.work_dir,
                 "Where uploaded jobs get their folders (default: under /var/tmp)")
      ->type_name("DIR");
  CLI::Option* script =
      app.add_option("--check-script", options.check_script,
                     "The site's own part of a health check; the node passes if it exits with 0")
          ->type_name("FILE");
  app.add_flag("--no-checks", options.skips_checks, "Run no health checks on this node")->excludes(script);
  app.add_flag("--share-stdin", options.shares_input,
               "Let users' programs read this worker's standard input");
  app.add_option("--http", flags.http, "Where to answer /healthz and /readyz")->type_name("HOST:PORT");
  app.add_option("--log-format", flags.log_format, "How to write its log")
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
}

int64_t size_in(std::string_view flag, const std::string& text) {
  const int64_t bytes = parse_size(text).value_or(-1);
  if (bytes < 0) throw InputError("{} is '{}'; give a size such as 64GiB, or 0 for none", flag, text);
  return bytes;
}

int run(int argc, char** argv) {
  DaemonOptions options{.name = host_name(), .cpu_slots = usable_cores()};
  Flags flags;
  CLI::App app("Offers this node to a tlcoord coordinator, and starts and watches its ranks.", "tlworker");
  declare(app, flags, options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see 'tlworker --help'", error.what());
  }

  log::start("tlworker", log::Level::kInfo,
             flags.log_format == "json" ? log::Format::kJson : log::Format::kText);
  if (options.cpu_slots < 1 || options.cpu_slots > 65536)
    throw InputError("--cpu-slots is {}; it must be from 1 to 65536", options.cpu_slots);
  if (options.name.empty() || options.name.size() > 253 || one_line(options.name) != options.name) {
    throw InputError("--name must be one line of 1 to 253 bytes, without control characters");
  }
  if (!flags.run_as.empty()) {
    options.run_as = find_account(flags.run_as);
    if (geteuid() != 0) throw InputError("--run-as needs a worker that runs as root");
  }
  options.snapshot_memory_bytes = size_in("--snapshot-memory", flags.snapshot_memory);
  options.spare_memory_bytes = size_in("--spare-memory", flags.spare_memory);
  if (!options.check_script.empty()) {
    options.check_script = fs::absolute(options.check_script);
    if (find_program(options.check_script, "").empty())
      throw InputError("--check-script: {} is no file that can be run; see its path and mode",
                       options.check_script.string());
  }
  options.config = flags.config;
  options.state_dir = flags.state_dir;
  options.orphan_timeout = parse_duration_flag("--orphan-timeout", flags.orphan_timeout);
  if (flags.linger) options.linger = parse_duration_flag("--linger", *flags.linger);
  if (flags.http) options.http = HostPort::parse(*flags.http, "--http");
  return run_daemon(options) ? EX_TEMPFAIL : kExitOk;
}

}  // namespace
}  // namespace tlcoord

int main(int argc, char** argv) {
  try {
    tlcoord::use_system_resolver();
    return tlcoord::run(argc, argv);
  } catch (const std::exception& error) {
    tlcoord::log::write_fatal_error("tlworker", error.what());
    return tlcoord::exit_status_for(error);
  }
}
