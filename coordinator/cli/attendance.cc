#include "coordinator/cli/attendance.h"

#include <unistd.h>

#include <future>
#include <set>
#include <thread>

#include "coordinator/cli/text_output.h"
#include "coordinator/core/job.h"

namespace tlcoord {

bool Attendance::is_asked_to_stop(Milliseconds wait) { return stop_.note(signals_.next(wait)); }

v1::JobStatus Attendance::attend(Client& client, const std::string& job,
                                 const std::function<v1::JobStatus()>& follow,
                                 const std::function<void()>& on_child_exit,
                                 const std::function<void()>& clean_up) {
  std::signal(SIGPIPE, SIG_IGN);
  std::packaged_task<v1::JobStatus()> task(follow);
  std::future<v1::JobStatus> outcome = task.get_future();
  const std::jthread follower([&] {
    task();
    kill(getpid(), kFollowEnded);
  });
  // Cancelling has its own thread, since it blocks while the coordinator is down. The thread that follows the
  // job reports the outage.
  std::future<v1::JobStatus> cancelling;
  try {
    while (outcome.wait_for(Milliseconds(0)) != std::future_status::ready) {
      const int signal = signals_.next(std::chrono::hours(1));
      if (signal == SIGCHLD) on_child_exit();
      if (stop_.note(signal))
        cancelling = std::async(std::launch::async, [&, signal] { return client.cancel(job, signal); });
      if (stop_.is_forced()) throw Error("left without waiting for {} to stop", job);
    }
  } catch (const Error& error) {
    // Exit at once: the thread that follows the job would not return until the job ends.
    show(stderr, fmt::format("\ntlcoord: {}\n", error.what()));
    clean_up();
    _exit(exit_status_for(error));
  }
  return outcome.get();
}

v1::JobStatus follow_with_logs(Client& client, const std::string& job,
                               const std::function<void(const v1::LogChunk&, bool after_gap)>& on_chunk) {
  std::future<void> logs = std::async(std::launch::async, [&] {
    v1::LogsRequest request;
    request.set_job(job);
    request.set_follow(true);
    try {
      client.logs(request, on_chunk);
    } catch (const AccessError&) {
      throw;
    } catch (const Error&) {
      client.cancel(job);  // as a closed pipe would end the program itself
      throw;
    }
  });
  int notices = 0;
  int failures = 0;
  std::string last_reason;
  std::set<std::string> told_stalls;
  v1::JobStatus last = client.watch(job, [&](const v1::JobStatus& status) {
    for (; notices < status.notices_size(); ++notices) show_notice(status.notices(notices));
    for (; failures < status.failures_size() - (status.is_failing() ? 1 : 0); ++failures)
      show(stderr, "tlcoord: " + to_text(status.failures(failures)));
    // Report each location once. A rank that evaluates alone would otherwise be reported at every evaluation.
    if (const v1::Stall& stall = status.stall();
        status.has_stall() && told_stalls.insert(stall.location()).second)
      show_notice(to_text(stall));
    if (status.reason().starts_with("waiting") &&
        std::exchange(last_reason, status.reason()) != status.reason())
      show_notice(fmt::format("{} is {}", job, status.reason()));
  });
  logs.get();
  return last;
}

}  // namespace tlcoord
