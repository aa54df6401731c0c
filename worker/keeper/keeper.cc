#include "worker/keeper/keeper.h"

#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "common/base/process_table.h"
#include "common/base/text.h"
#include "common/plan/plan_json.h"
#include "common/plan/snapshots.h"
#include "common/spec/job_check.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/resources.proto.h"
#include "worker/keeper/environment.h"
#include "worker/keeper/error_output.h"
#include "worker/keeper/python_stacks.h"

namespace tlcoord {
namespace {

constexpr int kLookPeriodMs = 100;
constexpr int kLookPeriodBeforeFirstStepMs = 10;  // that step ends a recovery, which is timed
constexpr double kSecondsOfQuickLooks = 10;
constexpr double kSecondsToFlush = 1;
constexpr double kSecondsBetweenMeasurements = 0.2;
// A program that shows no steps gets its spare once it has imported nothing for this long.
constexpr Milliseconds kQuietTimeForSpare{1000};
constexpr Milliseconds kWaitForFirstStep{10'000};  // for one that has imported PyTorch

bool try_to_create(const fs::path& path) {
  return Descriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)).is_open();
}

}  // namespace

void kill_descendants() {
  while (waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> children = own_children();
    for (const pid_t child : children) kill(child, SIGKILL);
    for (const pid_t child : children) waitpid(child, nullptr, 0);
  }
}

Keeper::Keeper(RankChannel& worker, v1::RankStart start)
    : worker_(worker),
      start_(std::move(start)),
      snapshot_files_(inherited_snapshot_files(start_.snapshots())) {}

v1::ProgramEnd Keeper::run() {
  const bool has_rank = start_.imports_file().empty() || wait_as_spare();
  const std::optional<HostPort> master = has_rank ? meet_other_nodes() : std::nullopt;
  if (!master) {
    kill_descendants();
    end_.set_was_stopped(true);
    return end_;
  }
  start_program(*master);
  watch_program();
  kill_descendants();
  relay_output();
  report_progress();
  if (end_.code() != 0 || end_.signal() != 0 || end_.was_failing())
    explain_failure(folder_, start_.rank() == 0 ? master->port : 0, end_);
  return end_;
}

bool Keeper::wait_as_spare() {
  // The next attempt's port is not known yet.
  if (const Launch launch = launch_for({start_.address(), 0}); starts_python(launch))
    spare_.emplace(folder_, launch, start_.imports_file());
  while (worker_.is_open()) {
    read_events();
    while (const std::optional<ChildExit> exit = try_reap(-1)) {
      if (!spare_ || exit->pid != spare_->pid()) continue;
      spare_.reset();
      if (exit->signal != 0)
        notify(fmt::format("the next restart is cold, since the spare Python on {} was killed by {}",
                           start_.node(), signal_name(exit->signal)));
      v1::FromRank message;
      message.set_is_spare_ready(false);
      worker_.send(message);
    }
    if (std::optional<v1::ToRank> order = worker_.receive(Milliseconds(0))) {
      if (order->has_start()) take_rank(order->start());
      return order->has_start();
    }
    std::array<pollfd, 2> news = {{{kChannelDescriptor, POLLIN, 0}, {signals_.fd(), POLLIN, 0}}};
    poll(news.data(), news.size(), kLookPeriodMs);
    while (signals_.next() != 0) {
    }
  }
  return false;
}

void Keeper::take_rank(v1::RankStart start) {
  start_ = std::move(start);
  snapshot_files_ = take_over_logs(worker_.take_descriptors());
}

// Returns where rank 0 will listen, or nothing if the attempt is stopped first.
std::optional<HostPort> Keeper::meet_other_nodes() {
  v1::FromRank request;
  v1::Rendezvous& rendezvous = *request.mutable_rendezvous();
  rendezvous.add_wants("master");
  if (start_.rank() == 0)
    (*rendezvous.mutable_puts())["master"] =
        HostPort{start_.address(), find_free_port(start_.address())}.to_string();
  // Probe the first node and the next node, to find a wrong address long before the program would time out.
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

void Keeper::require_reachable(const std::vector<std::string>& address_and_name) const {
  const HostPort address = HostPort::parse(address_and_name.at(0), "a node's address");
  if (const std::string problem = reach_problem(address); !problem.empty()) {
    throw Error("{} cannot reach {} at {} ({}); check the workers' --advertise addresses and any firewall",
                start_.node(), address_and_name.at(1), address.host, problem);
  }
}

Launch Keeper::launch_for(const HostPort& master) const {
  Launch launch = program_launch(start_, folder_, master);
  launch.output = output_.program_end();
  launch.errors = errors_.program_end();
  return launch;
}

void Keeper::start_program(const HostPort& master) {
  File::create(folder_.plan()).write(to_json(start_.plan()));
  state_server_ = StateServer::start(worker_, start_, std::move(snapshot_files_), folder_);
  const Launch launch = launch_for(master);
  // Record imports even if the job is not restartable yet, since using State makes it restartable.
  if (!start_.job().fault_tolerance().restarts_cold() && starts_python(launch))
    imports_.emplace(folder_.imports(), O_RDWR | O_CREAT);
  const bool is_warm = spare_ && spare_->fits(launch) && !try_reap(spare_->pid());
  if (!is_warm) kill_descendants();
  if (start_.rank() == 0 && !start_.job().has_upload()) code_.emplace(start_.job().command());
  if (is_warm) {
    spare_->release(launch);
    program_ = spare_->pid();
  } else {
    fs::remove(folder_.go());
    program_ = spawn(launch);
  }
  started_at_ = Clock::now();
  for (OutputRelay* relay : {&output_, &errors_}) relay->close_program_end();
  v1::FromRank message;
  for (std::string& entry : entries_of(launch.environment))
    message.mutable_environment()->add_entries(std::move(entry));
  worker_.send(message);
  message.set_program_pid(program_);
  worker_.send(message);
}

bool Keeper::must_wait() const {
  if (!ended_at_) return true;
  // A filter such as tee may still be passing on the last lines.
  const bool awaits_git = code_ && code_->is_pending();
  if ((output_.is_open() || errors_.is_open() || awaits_git) && seconds_since(*ended_at_) < kSecondsToFlush)
    return true;
  // After the signal to stop, a wrapper script may be gone at once while the program under it still saves.
  return has_signalled_ && !descendants_in_session().empty();
}

void Keeper::watch_program() {
  while (true) {
    while (const std::optional<ChildExit> exit = try_reap(-1)) {
      if (code_) code_->note_exit(*exit);
      if (exit->pid != program_) continue;
      ended_at_ = Clock::now();
      end_.set_code(exit->code);
      end_.set_signal(exit->signal);
    }
    relay_output();
    report_surroundings();
    stop_signals_.follow_up(ended_at_.has_value());
    if (!must_wait()) return;
    report_progress();
    while (const std::optional<v1::ToRank> order = worker_.receive(Milliseconds(0))) obey(*order);
    if (!worker_.is_open() || end_.outlived_grace()) return;
    ask_for_spare();
    const bool is_recovering = start_.attempt().number() > 0 && !progress_.has_stepped() &&
                               seconds_since(started_at_) < kSecondsOfQuickLooks;
    wait_for_news(is_recovering ? kLookPeriodBeforeFirstStepMs : kLookPeriodMs);
  }
}

void Keeper::wait_for_news(int timeout_ms) {
  std::array<pollfd, 4> news = {
      {{kChannelDescriptor, POLLIN, 0}, {signals_.fd(), POLLIN, 0}, output_.interest(), errors_.interest()}};
  poll(news.data(), news.size(), timeout_ms);
  while (signals_.next() != 0) {
  }
}

void Keeper::obey(const v1::ToRank& order) {
  if (order.has_user_signal() && !ended_at_) kill(program_, order.user_signal());
  if (order.has_snapshot_reserved()) state_server_->take_verdict(order.snapshot_reserved());
  if (order.has_stop()) stop(order.stop());
  if (order.has_stack_request()) {
    v1::FromRank message;
    *message.mutable_stack() = take_python_stacks(folder_, progress_.stepping_pid(), order.stack_request());
    worker_.send(message);
  }
}

void Keeper::stop(const v1::Stop& order) {
  // A program that has ended by itself keeps its own outcome.
  if (ended_at_ && !has_signalled_) return;
  const bool is_kill = order.signal() == SIGKILL;
  if (has_signalled_ && !is_kill) return;
  if (progress_.has_state() && !is_kill && !order.has_failed() && try_to_create(folder_.stop())) {
    if (start_.rank() == 0 && order.signal() == SIGINT)
      notify(
          "the program saves and stops at its next commit; another Ctrl-C leaves without waiting for that");
    return;
  }
  if (is_kill && (has_signalled_ || is_visible(folder_.stop()))) log_last_stack();
  if (!has_signalled_) end_.set_was_failing(shows_own_error(folder_));
  has_signalled_ = true;
  end_.set_was_stopped(true);
  end_.set_outlived_grace(is_kill);
  stop_signals_.send(order.signal());
}

void Keeper::log_last_stack() {
  const v1::RankStack stack = take_python_stacks(folder_, progress_.stepping_pid(), {});
  if (stack.threads().empty()) return;
  std::string text =
      "[tlcoord: the grace period has run out. The rank is killed here, most recent call first:]\n";
  for (const v1::Frame& frame : stack.threads(0).frames())
    text += fmt::format("  {}:{} in {}\n", frame.file(), frame.line(), frame.function());
  errors_.pump();
  errors_.store(text);
}

void Keeper::relay_output() {
  for (OutputRelay* relay : {&output_, &errors_}) {
    relay->pump();
    if (relay->problem().empty() || std::exchange(has_told_of_loss_, true)) continue;
    notify(
        fmt::format("warning: some of the ranks' output is lost, since the worker on {} cannot store it: {}",
                    start_.node(), relay->problem()));
  }
}

void Keeper::report_progress() {
  read_events();
  if (const std::optional<v1::FromRank> news = progress_.take_news()) worker_.send(*news);
}

void Keeper::report_surroundings() {
  v1::FromRank message;
  if (const std::optional<v1::CodeVersion> version = code_ ? code_->take() : std::nullopt) {
    *message.mutable_code() = *version;
    worker_.send(message);
  }
  const int64_t limit = start_.job().resources().memory_bytes();
  if (limit == 0 || seconds_since(measured_at_) < kSecondsBetweenMeasurements) return;
  message.set_memory_use(memory_use(getpid(), limit));
  measured_at_ = Clock::now();
  worker_.send(message);
}

void Keeper::read_events() {
  for (const Json& event : parse_lines(events_.take_lines())) {
    if (member(event, "notice").is_string()) notify(one_line(event["notice"].get<std::string>()));
    if (event.contains("has_stopped")) end_.set_was_stopped(true);
    if (event.contains("is_spare_ready") && program_ == 0) {
      v1::FromRank message;
      message.set_is_spare_ready(true);
      worker_.send(message);
    }
  }
}

// Not before the first step, so that the spare's imports do not slow the start.
void Keeper::ask_for_spare() {
  if (!is_restartable(start_.job()) && !progress_.has_state()) return;
  if (!imports_) {
    if (progress_.stepping_pid() == 0 || start_.job().fault_tolerance().restarts_cold() ||
        std::exchange(has_asked_for_spare_, true))
      return;
    return notify(
        "restarts are cold, since the command starts Python through another program; for warm restarts, "
        "give python itself as the command");
  }
  if (has_asked_for_spare_ || imports_->size() == 0) return;
  const auto quiet_time =
      fs::file_time_type::clock::now() - fs::last_write_time(fmt::format("/proc/self/fd/{}", imports_->fd()));
  const bool uses_pytorch = is_visible(folder_.path() / fmt::format("watcher-{}", program_));
  if (!progress_.has_stepped() && quiet_time < (uses_pytorch ? kWaitForFirstStep : kQuietTimeForSpare))
    return;
  has_asked_for_spare_ = true;
  v1::FromRank message;
  message.set_imports_file(folder_.imports());
  worker_.send(message);
}

void Keeper::notify(const std::string& notice) {
  v1::FromRank message;
  message.set_notice(notice);
  worker_.send(message);
}

}  // namespace tlcoord
