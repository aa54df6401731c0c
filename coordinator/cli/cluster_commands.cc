#include <ranges>
#include "common/base/process.h"
#include "common/base/text.h"
#include "coordinator/cli/check_text.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/job_argument.h"
#include "coordinator/cli/log_printer.h"
#include "coordinator/cli/progress_display.h"
#include "coordinator/cli/sweep.h"
#include "coordinator/cli/text_output.h"
#include "coordinator/cli/upload.h"
#include "coordinator/core/job.h"
#include "coordinator/core/job_status.h"
#include "coordinator/core/status_json.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kFinishedJobsShownFor = std::chrono::days(1);

Client connect(const Arguments& arguments) { return Client(client_access(arguments)); }

ExitStatus follow(Client& client, const std::string& job, std::FILE* stream) {
  ProgressDisplay display(stream);
  return display.finish(client.watch(job, [&](const v1::JobStatus& status) { display.update(status); }));
}

// One after the other. It fails if any of them does.
ExitStatus follow_all(Client& client, const std::vector<std::string>& jobs, std::FILE* stream) {
  ExitStatus status = kExitOk;
  for (const std::string& job : jobs) status = std::max(status, follow(client, job, stream));
  return status;
}

void tell_of_submitted(const v1::JobStatus& status) {
  for (const std::string& notice : status.notices()) show_notice(notice);
  if (status.state() == v1::JOB_STATE_QUEUED)
    show_notice(fmt::format("{} is queued, {}", status.id(), status.reason()));
  if (status.state() == v1::JOB_STATE_FAILED)
    show_notice(fmt::format("warning: {} has failed: {}", status.id(), status.reason()));
}

void tell_of_cancelled(const v1::JobStatus& status) {
  if (!is_final(status.state())) {
    show(stdout,
         fmt::format("{0} is saving and stopping; 'tlcoord wait {0}' returns when it has\n", status.id()));
  } else {
    show_result(fmt::format("{} {} {}\n", status.id(),
                            status.state() == v1::JOB_STATE_CANCELLED ? "is" : "had already",
                            name_of(status.state())));
  }
}

template <typename Result>
ExitStatus print(const Arguments& arguments, const Result& result) {
  show_result(arguments.json ? to_json(result) : to_text(result));
  return kExitOk;
}

}  // namespace

ExitStatus submit_command(const Arguments& arguments) {
  std::vector<JobFile> files = load_sweep(arguments);
  std::vector<const v1::Job*> jobs;
  for (const JobFile& file : files) jobs.push_back(&file.job);
  Client client = connect(arguments);
  Uploader uploader(client, jobs);
  std::vector<std::string> ids;
  for (JobFile& file : files) {
    try {
      ids.push_back(file.locating([&] {
        uploader.upload(file.job);
        return client.submit(file.job, arguments.wait_for_workers).job();
      }));
    } catch (const InputError&) {
      if (!ids.empty())
        show_notice(
            fmt::format("the sweep stops at {}. The jobs before it stay; 'tlcoord cancel {}' ends them",
                        file.job.name(), join(ids, " ")));
      throw;
    }
    if (ids.size() == 1 && !file.notice.empty()) show_notice(file.notice);
    show_result(ids.back() + "\n");
  }
  if (arguments.wait) return follow_all(client, ids, stderr);
  tell_of_submitted(client.status(ids.front()));
  return kExitOk;
}

ExitStatus wait_command(const Arguments& arguments) {
  Client client = connect(arguments);
  std::vector<std::string> ids;
  for (const std::string& job : arguments.jobs) ids.push_back(client.status(job).id());
  return follow_all(client, ids, stdout);
}

// A job that cannot be cancelled does not spare the others.
ExitStatus cancel_command(const Arguments& arguments) {
  Client client = connect(arguments);
  ExitStatus status = kExitOk;
  const auto note = [&](const Error& error) {
    show(stderr, fmt::format("tlcoord: {}\n", error.what()));
    status = std::max(status, exit_status_for(error));
  };
  // Last first, so that a queued job does not start in the place of one that is cancelled before it.
  for (const std::string& job : arguments.jobs | std::views::reverse) {
    try {
      tell_of_cancelled(client.cancel(job));
    } catch (const InputError& error) {
      note(error);
    } catch (const DeniedError& error) {
      note(error);
    }
  }
  return status;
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
  connect(arguments).drain(arguments.name, true, arguments.now, arguments.reason);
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

ExitStatus remove_command(const Arguments& arguments) {
  connect(arguments).remove_nodes(arguments.names);
  show_notice(
      "what uploaded jobs wrote there stays on those machines, and download finds it only if they join "
      "again");
  show_result(fmt::format("removed {}\n", join(arguments.names, ", ")));
  return kExitOk;
}

ExitStatus check_command(const Arguments& arguments) {
  const v1::NodeList results = connect(arguments).check(arguments.names);
  show_result(arguments.json ? checks_to_json(results) : checks_to_text(results));
  return have_all_passed(results) ? kExitOk : kExitFailed;
}

ExitStatus status_command(const Arguments& arguments) {
  return print(arguments, connect(arguments).status(arguments.job));
}

ExitStatus stacks_command(const Arguments& arguments) {
  return print(arguments, connect(arguments).stacks(arguments.job));
}

ExitStatus jobs_command(const Arguments& arguments) {
  v1::ListRequest filter;
  for (const std::string& owner : arguments.owners) filter.add_owners(printable(owner));
  for (const std::string& state : arguments.states)
    filter.add_states(value_named<v1::JobState>(state).value());
  std::vector<v1::JobStatus> jobs = connect(arguments).jobs(filter);
  if (arguments.json || arguments.all) return print(arguments, jobs);
  const size_t hidden = std::erase_if(jobs, [](const v1::JobStatus& job) {
    return job.ended_ms() != 0 && unix_ms_now() - job.ended_ms() > kFinishedJobsShownFor.count();
  });
  print(arguments, jobs);
  if (hidden > 0)
    show_notice(fmt::format("--all also shows the {} that ended over a day ago",
                            count_of(static_cast<int64_t>(hidden), "job")));
  return kExitOk;
}

ExitStatus nodes_command(const Arguments& arguments) { return print(arguments, connect(arguments).nodes()); }

ExitStatus logs_command(const Arguments& arguments) {
  v1::LogsRequest request;
  request.set_job(arguments.job);
  request.set_follow(arguments.follow);
  if (arguments.rank) request.set_rank(*arguments.rank);
  if (arguments.attempt) request.set_attempt(*arguments.attempt);

  if (arguments.tail) request.set_tail(*arguments.tail);
  request.set_wants_times(arguments.timestamps || arguments.tail);
  LogPrinter printer(LogPrinter::by_rank, request.wants_times());
  connect(arguments).logs(request, std::bind_front(&LogPrinter::print, &printer));
  printer.finish();
  return kExitOk;
}

}  // namespace tlcoord
