// tlkeeper: runs one rank of a user's program for a worker. Every descendant of the program stays its
// descendant, and it ends them all before it exits, also when the worker has been killed.

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "common/base/process_table.h"
#include "common/base/text.h"
#include "worker/channel/rank_channel.h"
#include "worker/keeper/output_relay.h"
#include "worker/keeper/ports.h"
#include "worker/keeper/program_files.h"

namespace tlcoord {
namespace {

constexpr int kLookPeriodMs = 100;
constexpr double kSecondsToFlush = 1;

void kill_descendants() {
  while (waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> children = own_children();
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
}

class Keeper {
 public:
  Keeper(RankChannel& worker, const v1::RankStart& start) : worker_(worker), start_(start), files_(start) {}

  v1::ProgramEnd run() {
    const std::optional<HostPort> master = meet_other_nodes();
    if (!master) {
      end_.set_was_stopped(true);
      return end_;
    }
    start_program(*master);
    watch_program();
    kill_descendants();
    relay_output();
    report_progress();
    if (end_.code() != 0 || end_.signal() != 0 || end_.was_failing()) files_.explain(end_, master->port);
    return end_;
  }

 private:
  // Returns where rank 0 will listen, or nothing if the attempt is stopped first.
  std::optional<HostPort> meet_other_nodes() {
    v1::FromRank request;
    v1::Rendezvous& rendezvous = *request.mutable_rendezvous();
    rendezvous.add_wants("master");
    if (start_.rank() == 0)
      (*rendezvous.mutable_puts())["master"] =
          HostPort{start_.address(), find_free_port(start_.address())}.to_string();
    // Trying the first node and the next one finds a wrong address long before the program would time out.
    if (start_.local_rank() == 0 && start_.node_count() > 1) {
      const HostPort own{start_.address(), beacon_.emplace(start_.address()).port()};
      (*rendezvous.mutable_puts())[fmt::format("node/{}", start_.node_rank())] =
          own.to_string() + '\n' + start_.node();
      for (const int node : std::set{0, (start_.node_rank() + 1) % start_.node_count()})
        rendezvous.add_wants(fmt::format("node/{}", node));
    }
    worker_.send(request);
    const std::optional<v1::ToRank> reply = worker_.receive();
    if (!reply || !reply->has_rendezvous()) return std::nullopt;
    for (const auto& entry : reply->rendezvous().values()) {
      if (entry.first != "master") require_reachable(split(entry.second, '\n'));
    }
    return HostPort::parse(reply->rendezvous().values().at("master"), "rank 0's address");
  }

  void require_reachable(const std::vector<std::string>& address_and_name) const {
    const HostPort address = HostPort::parse(address_and_name.at(0), "a node's address");
    if (const std::string problem = reach_problem(address); !problem.empty()) {
      throw Error("{} cannot reach {} at {} ({}); check the workers' --advertise addresses and any firewall",
                  start_.node(), address_and_name.at(1), address.host, problem);
    }
  }

  void start_program(const HostPort& master) {
    const v1::Command& command = start_.job().command();
    if (chdir(command.workdir().c_str()) != 0)
      throw InputError("cannot enter the workdir, {}: {}; every node needs it", command.workdir(),
                       errno_text());
    Launch launch{{command.words().begin(), command.words().end()},
                  files_.environment(master),
                  output_.program_end(),
                  errors_.program_end()};
    const auto path = launch.environment.find("PATH");
    launch.arguments[0] =
        find_program(command.words(0), path != launch.environment.end() ? path->second : "/usr/bin:/bin");
    if (launch.arguments[0].empty()) {
      throw InputError(
          "there is no program '{}' that may be run, in {}; give its path, such as ./{}, or set env.PATH",
          command.words(0), command.words(0).find('/') == std::string::npos ? "the PATH" : command.workdir(),
          fs::path(command.words(0)).filename().string());
    }
    program_ = spawn(launch);
    for (OutputRelay* relay : {&output_, &errors_}) relay->close_program_end();
    v1::FromRank message;
    message.set_program_pid(program_);
    worker_.send(message);
  }

  bool must_wait() const {
    if (!ended_at_) return true;
    // A filter such as tee may still be passing on the last lines.
    if ((output_.is_open() || errors_.is_open()) && seconds_since(*ended_at_) < kSecondsToFlush) return true;
    // After a SIGTERM, a wrapper script may be gone at once while the program under it still saves.
    return end_.was_stopped() && !descendants_in_session().empty();
  }

  void watch_program() {
    while (true) {
      while (const std::optional<ChildExit> exit = try_reap(-1)) {
        if (exit->pid != program_) continue;
        ended_at_ = Clock::now();
        end_.set_code(exit->code);
        end_.set_signal(exit->signal);
      }
      relay_output();
      if (!must_wait()) return;
      while (const std::optional<v1::ToRank> order = worker_.receive(Milliseconds(0))) obey(*order);
      if (!worker_.is_open() || end_.outlived_grace()) return;
      report_progress();
      std::array<pollfd, 4> news = {{{kChannelDescriptor, POLLIN, 0},
                                     {signals_.fd(), POLLIN, 0},
                                     output_.interest(),
                                     errors_.interest()}};
      poll(news.data(), news.size(), kLookPeriodMs);
      while (signals_.next() != 0) {
      }
    }
  }

  void obey(const v1::ToRank& order) {
    if (order.has_user_signal() && !ended_at_) kill(program_, order.user_signal());
    // One that has ended by itself keeps its own outcome.
    if (!order.has_stop_signal() || (ended_at_ && !end_.was_stopped())) return;
    if (!end_.was_stopped()) end_.set_was_failing(files_.shows_own_error());
    end_.set_was_stopped(true);
    end_.set_outlived_grace(order.stop_signal() == SIGKILL);
    const std::vector<pid_t> descendants = descendants_in_session();
    // SIGCONT, since one that is suspended could not act on the other.
    for (const int signal : {order.stop_signal(), SIGCONT}) {
      kill(-program_, signal);
      for (const pid_t pid : descendants) {
        if (getpgid(pid) != program_) kill(pid, signal);
      }
    }
  }

  void relay_output() {
    for (OutputRelay* relay : {&output_, &errors_}) {
      relay->pump();
      if (relay->problem().empty() || std::exchange(has_told_of_loss_, true)) continue;
      v1::FromRank message;
      message.set_notice(fmt::format(
          "warning: some of the ranks' output is lost, since the worker on {} cannot store it: {}",
          start_.node(), relay->problem()));
      worker_.send(message);
    }
  }

  void report_progress() {
    if (const std::optional<v1::Progress> progress = files_.take_progress()) {
      v1::FromRank message;
      *message.mutable_progress() = *progress;
      worker_.send(message);
    }
  }

  // Only the worker decides when to stop, even if a service manager signals every process.
  SignalQueue signals_{SIGCHLD, SIGTERM, SIGINT, SIGHUP};
  RankChannel& worker_;
  const v1::RankStart& start_;
  ProgramFiles files_;
  std::optional<Beacon> beacon_;
  pid_t program_ = 0;
  std::optional<Time> ended_at_;
  OutputRelay output_{STDOUT_FILENO};
  OutputRelay errors_{STDERR_FILENO};
  bool has_told_of_loss_ = false;
  v1::ProgramEnd end_;
};

int run() {
  RankChannel worker("tlkeeper");
  prctl(PR_SET_PDEATHSIG, 0);  // the channel tells of the worker's death, and leaves time to clean up
  adopt_orphans();
  const std::optional<v1::ToRank> first = worker.receive();
  v1::FromRank last;
  try {
    if (first) *last.mutable_program_end() = Keeper(worker, first->start()).run();
  } catch (const std::exception& error) {
    kill_descendants();
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr &&
                              dynamic_cast<const FileError*>(&error) == nullptr;
    last.mutable_farewell()->set_kind(is_bad_input ? v1::Farewell::BAD_INPUT : v1::Farewell::INTERNAL);
    last.mutable_farewell()->set_message(printable(error.what()));
  }
  worker.send(last);
  return last.has_program_end() ? kExitOk : kExitFailed;
}

}  // namespace
}  // namespace tlcoord

int main() {
  try {
    return tlcoord::run();
  } catch (const std::exception& error) {
    fmt::print(stderr, "tlkeeper: {}\n", error.what());
    return tlcoord::exit_status_for(error);
  }
}
