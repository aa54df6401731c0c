#include "common/base/process.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_argument.h"
#include "coordinator/cli/log_printer.h"
#include "coordinator/cli/progress_display.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/core/job.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/status_json.h"

namespace tlcoord {
namespace {

Client connect(const Arguments& arguments) {
  return Client(read_access_file(find_client_config(arguments.config)));
}

ExitStatus follow(Client& client, const std::string& job, std::FILE* stream) {
  ProgressDisplay display(stream);
  return display.finish(client.watch(job, [&](const v1::JobStatus& status) { display.update(status); }));
}

template <typename Result>
ExitStatus print(const Arguments& arguments, const Result& result) {
  show_result(arguments.json ? to_json(result) : to_text(result));
  return kExitOk;
}

}  // namespace

ExitStatus submit_command(const Arguments& arguments) {
  const JobFile file = load_job(arguments);
  Client client = connect(arguments);
  const std::string id =
      file.locating([&] { return client.submit(file.job, arguments.wait_for_workers).job(); });
  if (!file.notice.empty()) show_notice(file.notice);
  show_result(id + "\n");
  if (arguments.wait) return follow(client, id, stderr);
  const v1::JobStatus status = client.status(id);
  for (const std::string& notice : status.notices()) show_notice(notice);
  if (status.state() == v1::JOB_STATE_QUEUED)
    show_notice(fmt::format("{} is queued, {}", id, status.reason()));
  if (status.state() == v1::JOB_STATE_FAILED)
    show_notice(fmt::format("warning: {} has failed: {}", id, status.reason()));
  return kExitOk;
}

ExitStatus wait_command(const Arguments& arguments) {
  Client client = connect(arguments);
  return follow(client, arguments.job, stdout);
}

ExitStatus cancel_command(const Arguments& arguments) {
  const v1::JobStatus status = connect(arguments).cancel(arguments.job);
  if (!is_final(status.state())) {
    show(stdout,
         fmt::format("{0} is saving and stopping; 'tlcoord wait {0}' returns when it has\n", status.id()));
  } else {
    show_result(fmt::format("{} {} {}\n", status.id(),
                            status.state() == v1::JOB_STATE_CANCELLED ? "is" : "had already",
                            name_of(status.state())));
  }
  return kExitOk;
}

ExitStatus signal_command(const Arguments& arguments) {
  const std::optional<int> signal = parse_signal(arguments.signal);
  if (!signal)
    throw InputError("'{}' is no signal; give a name such as USR1, or a number from 1 to 31",
                     arguments.signal);
  const v1::JobStatus status = connect(arguments).signal(arguments.job, *signal);
  show_result(fmt::format("{} is on its way to the ranks of {}\n", signal_name(*signal), status.id()));
  return kExitOk;
}

ExitStatus drain_command(const Arguments& arguments) {
  connect(arguments).drain(arguments.name, true, arguments.now);
  show_result(
      fmt::format("{0} takes no more work, and its jobs are moving; 'tlcoord undrain {0}' ends that\njobs "
                  "that cannot restart {1}\n",
                  arguments.name, arguments.now ? "are being ended" : "finish first, unless you pass --now"));
  return kExitOk;
}

ExitStatus undrain_command(const Arguments& arguments) {
  connect(arguments).drain(arguments.name, false);
  show_result(fmt::format("{} takes work again\n", arguments.name));
  return kExitOk;
}

ExitStatus status_command(const Arguments& arguments) {
  return print(arguments, connect(arguments).status(arguments.job));
}

ExitStatus stacks_command(const Arguments& arguments) {
  return print(arguments, connect(arguments).stacks(arguments.job));
}

ExitStatus jobs_command(const Arguments& arguments) { return print(arguments, connect(arguments).jobs()); }

ExitStatus nodes_command(const Arguments& arguments) { return print(arguments, connect(arguments).nodes()); }

ExitStatus logs_command(const Arguments& arguments) {
  v1::LogsRequest request;
  request.set_job(arguments.job);
  request.set_follow(arguments.follow);
  if (arguments.rank) request.set_rank(*arguments.rank);
  if (arguments.attempt) request.set_attempt(*arguments.attempt);

  LogPrinter printer;
  connect(arguments).logs(request, std::bind_front(&LogPrinter::print, &printer));
  printer.finish();
  return kExitOk;
}

}  // namespace tlcoord
