#include "worker/daemon/daemon.h"

#include "common/base/gpus.h"
#include "common/base/hash.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/process_table.h"
#include "common/base/text.h"
#include "common/plan/snapshots.h"
#include "common/spec/task.h"
#include "proto/job.proto.h"
#include "worker/core/node.h"
#include "worker/daemon/coordinator_link.h"
#include "worker/daemon/errand_processes.h"
#include "worker/daemon/health.h"
#include "worker/daemon/log_shipper.h"
#include "worker/daemon/node_description.h"
#include "worker/daemon/rank_process.h"
#include "worker/daemon/session_processes.h"
#include "worker/daemon/snapshot_server.h"
#include "worker/daemon/spare_processes.h"
#include "worker/daemon/survivor_processes.h"

namespace tlcoord {
namespace {

constexpr int64_t kMaxReportBytes = 64 << 20;
constexpr double kSecondsForOrphans = 1;
constexpr double kSecondsBetweenLooks = 0.2;

std::string label(const RankKey& key) {
  return fmt::format("rank {} of {}, attempt {}", key.rank, key.attempt.job, key.attempt.number);
}

// The shell around Node: one thread that polls signals, the link and the ranks' sockets.
class Daemon {
 public:
  Daemon(const DaemonOptions& options, const Access& access)
      : lock_(lock_state_folder(options.state_dir, "worker")),
        address_(choose_address(options, access)),
        snapshots_(options.snapshot_memory_bytes),
        snapshot_server_(address_, snapshots_),
        node_(describe_node(options, address_, snapshot_server_.port(), gpu_survey_), options.orphan_timeout,
              Clock::now(), options.spare_memory_bytes),
        custody_(options.state_dir, options.run_as, options.shares_input),
        link_(access),
        logs_(options.state_dir / "logs", access),
        sessions_(node_, custody_, work_folder_, access),
        check_script_(options.check_script),
        last_report_(options.state_dir / "last-report"),
        linger_(options.linger),
        health_(options.http) {
    v1::WorkerReport last;
    if (path_exists(last_report_) && last.ParseFromString(read_file(last_report_, kMaxReportBytes)))
      node_.inherit(std::move(last));
  }

  // Returns whether the worker has shut down in order to be restarted.
  bool run() {
    while (true) {
      while (carry_out(node_.decide(Clock::now()))) {
      }
      health_.note(state());
      if (stop_.is_forced() ||
          (node_.is_leaving() && !node_.has_live_ranks() && !is_still_needed() && !lingers()))
        break;
      wait_for_events();
      take_events();
    }
    // Keep the last report for the next start. If the coordinator is down now, it would otherwise mistake
    // this orderly stop for a lost node.
    v1::WorkerReport last = node_.report();
    if (!last.attempts().empty() && !last.has_predecessor())
      write_file_atomically(last_report_, last.SerializeAsString());
    return !stop_.is_made();
  }

 private:
  Health::State state() const {
    if (node_.is_leaving()) return Health::State::kLeaving;
    return node_.is_in_touch(Clock::now()) ? Health::State::kReady : Health::State::kUnconnected;
  }

  bool is_still_needed() {
    if (!node_.holds_needed_snapshots(Clock::now()) && !node_.holds_needed_files(Clock::now())) return false;
    if (!std::exchange(has_told_of_staying_, true))
      log::info("staying until no job needs the snapshots or files that are here");
    return true;
  }

  bool lingers() {
    if (!lingering_since_) lingering_since_ = Clock::now();
    return Clock::now() - *lingering_since_ < linger_ && (node_.has_attempts() || logs_.has_work());
  }

  void wait_for_events() const {
    std::vector<pollfd> interests = {
        {signals_.fd(), POLLIN, 0}, {link_.fd(), POLLIN, 0}, {snapshots_.fd(), POLLIN, 0}};
    for (const auto& [key, process] : processes_) interests.push_back(process.interest());
    errands_.add_interests(interests);
    spares_.add_interests(interests);
    const auto timeout = std::chrono::ceil<Milliseconds>(node_.next_decision() - Clock::now());
    poll(interests.data(), interests.size(),
         static_cast<int>(std::clamp<int64_t>(timeout.count(), 0, health_.period().count())));
  }

  void take_events() {
    while (const int signal = signals_.next()) {
      if (signal == SIGUSR1) {
        log::info("taking no new work, and restarting once that would end no program");
        node_.leave_when_free();
      }
      if (!stop_.note(signal)) continue;
      log::info("shutting down once the ranks have saved and stopped");
      node_.leave();
    }
    // Collect exits first, so that a rank that died by itself is not reported as killed by the worker.
    while (const std::optional<ChildExit> exit = try_reap(-1)) bury(*exit);
    custody_.watch_memory();
    for (auto& [key, process] : processes_) listen(key, process);
    set_survivors_aside();
    errands_.listen();
    spares_.listen();
    if (auto snapshots = snapshots_.take_news()) node_.holds(std::move(*snapshots));
    if (seconds_since(looked_at_) >= kSecondsBetweenLooks) {
      looked_at_ = Clock::now();
      for (const auto& [key, process] : processes_) {
        node_.saw_suspension(key, process.is_suspended());
        node_.saw_memory(key, process.resident_bytes());
        check_memory_use(key, process);
      }
      spares_.measure_memory();
    }

    CoordinatorLink::News news = link_.take_news();
    if (news.is_new_stream) node_.connected();
    if (news.assignment) snapshots_.set_link_key(news.assignment->link_key());
    if (news.assignment) node_.assigned(std::move(*news.assignment), Clock::now());
  }

  void check_memory_use(const RankKey& key, const RankProcess& process) {
    if (process.memory_limit() > 0) node_.saw_memory_use(key, process.memory_use(), process.memory_limit());
  }

  void listen(const RankKey& key, RankProcess& process) {
    // A rank is its user's process, so it may speak only for itself.
    const auto as_own = [&](v1::SnapshotShard shard) {
      shard.mutable_attempt()->set_cluster(key.attempt.cluster);
      shard.mutable_attempt()->set_job(key.attempt.job);
      shard.mutable_attempt()->set_number(key.attempt.number);
      return shard;
    };
    for (const v1::FromRank& message : process.pump()) {
      if (message.has_snapshot()) {
        snapshots_.label(as_own(message.snapshot()));
      } else if (message.has_snapshot_reservation()) {
        v1::ToRank verdict;
        verdict.set_snapshot_reserved(snapshots_.reserve(as_own(message.snapshot_reservation())));

        if (verdict.snapshot_reserved())
          process.allow_snapshots(kSnapshotSlots * message.snapshot_reservation().bytes());
        process.send(verdict);
      } else {
        node_.heard(key, message);
      }
    }
  }

  void set_survivors_aside() {
    for (auto at = processes_.begin(); at != processes_.end();) {
      const auto entry = at++;
      auto& [key, process] = *entry;
      if (!process.survivor()) continue;
      v1::RankExit end = process.describe({});
      *end.mutable_survivor() = *process.survivor();
      const std::optional<SpareKey> survivor = node_.survived(key, std::move(end));
      if (!survivor) continue;
      log::info("{} has left the attempt, and its process waits for the next", label(key));
      logs_.close(key);
      survivors_.add(*survivor, std::move(process));
      processes_.erase(entry);
    }
  }

  void bury(const ChildExit& exit) {
    if (survivors_.bury(exit)) return;
    if (spares_.bury(exit) || sessions_.bury(exit)) {
      if (exit.signal != 0) kill_orphans();
      return;
    }
    const auto found = std::find_if(processes_.begin(), processes_.end(),
                                    [&](const auto& entry) { return entry.second.pid() == exit.pid; });
    if (found == processes_.end()) return errands_.bury(exit);  // or else it is an adopted orphan
    auto& [key, process] = *found;
    listen(key, process);
    if (exit.signal != 0 || process.has_failed()) check_memory_use(key, process);
    if (process.is_keeper() && exit.signal != 0) kill_orphans();
    v1::RankExit end = process.describe(exit);
    end.set_out_of_memory(end.signal() == SIGKILL && custody_.saw_oom_kill());
    log::info("{} ended with {}", label(key),
              end.signal() != 0 ? signal_name(end.signal()) : fmt::format("code {}", end.code()));
    node_.exited(key, std::move(end));
    logs_.close(key);
    processes_.erase(found);
  }

  // A keeper that was killed has left its program's processes to us.
  void kill_orphans() const {
    const auto is_rank = [&](pid_t pid) {
      return errands_.has(pid) || spares_.has(pid) || survivors_.has(pid) || sessions_.has(pid) ||
             std::any_of(processes_.begin(), processes_.end(),
                         [&](const auto& entry) { return entry.second.pid() == pid; });
    };
    // Give up after a while, since a process that is stuck in a driver must not stop the heartbeats.
    for (const Time start = Clock::now(); seconds_since(start) < kSecondsForOrphans;) {
      std::vector<pid_t> orphans = own_children();
      std::erase_if(orphans, is_rank);
      if (orphans.empty()) return;
      for (const pid_t pid : orphans) {
        kill(pid, SIGKILL);
        try_reap(pid);
      }
    }
  }

  // Returns whether it gave the core news to decide on.
  bool carry_out(NodeEffects effects) {
    for (const auto& [key, order] : effects.stop) processes_.at(key).stop(order);
    for (const auto& [key, signal] : effects.pass_on) processes_.at(key).pass_on(signal);
    if (effects.keep_snapshots) snapshots_.keep(std::move(*effects.keep_snapshots), effects.start);
    for (const SpareKey& key : effects.dismiss_spares) spares_.dismiss(key);
    for (const SpareKey& key : effects.kill_survivors) survivors_.kill(key);
    for (v1::RankStart& start : effects.start) start_rank(start);
    for (const v1::RankStart& start : effects.start_spares) spares_.start(start);
    for (const auto& [key, message] : effects.send) processes_.at(key).send(message);
    for (const AttemptKey& key : effects.kill_errands) errands_.kill(key);
    for (v1::Errand& errand : effects.start_errands) start_errand(std::move(errand));
    for (const v1::SessionOrders& orders : effects.start_sessions) sessions_.start(orders, processes_);
    for (const int64_t id : effects.end_sessions) sessions_.end(id);
    if (const auto& old = effects.remove_folders_before) work_folder_.remove_before(old->first, old->second);
    for (const std::string& line : effects.log) log::warning("{}", line);
    if (effects.reconnect) link_.reconnect();
    if (effects.report) link_.send(std::move(*effects.report));
    return !effects.start.empty() || !effects.start_errands.empty() || !effects.start_sessions.empty();
  }

  void start_errand(v1::Errand errand) {
    if (errand.has_check()) errand.mutable_check()->set_script(check_script_);
    try {
      if (errand.job().has_upload()) work_folder_.ensure_exists();
    } catch (const Error& error) {
      return node_.errand_exited(AttemptKey::of(errand.id()), one_line(error.what()));
    }
    errands_.start(std::move(errand));
  }

  void start_rank(v1::RankStart& start) {
    const RankKey key{AttemptKey::of(start.attempt()), start.rank()};
    std::optional<RankProcess> warm = survivors_.take(SpareKey::of(start));
    if (!warm) warm = spares_.take(SpareKey::of(start));
    try {
      const bool is_program = task_of(start.job()).runs_user_program;
      std::optional<File> errors = is_program ? std::optional(logs_.open({key, true})) : std::nullopt;
      const std::vector<SharedFile> files = snapshots_.equip(start);
      File log = logs_.open({key});

      if (warm && warm->try_promote(start, log, errors, files)) {
        processes_.emplace(key, std::move(*warm));
      } else {
        processes_.try_emplace(key, start, custody_, std::move(log), std::move(errors), files,
                               gpu_survey_.gpus);
      }
      const pid_t pid = processes_.at(key).pid();
      if (!is_program) node_.started(key, pid);
      log::info("started {} as process {}", label(key), pid);
    } catch (const Error& error) {
      v1::RankExit exit;
      exit.set_code(kExitFailed);
      exit.mutable_exit_reason()->set_message(
          printable(fmt::format("could not be started: {}", error.what())));
      log::error("{} {}", label(key), exit.exit_reason().message());
      node_.exited(key, exit);
      logs_.close(key);
    }
  }

  SignalQueue signals_{SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGUSR1};
  File lock_;
  std::string address_;
  SnapshotStore snapshots_;
  SnapshotServer snapshot_server_;
  GpuSurvey gpu_survey_ = find_gpus();
  Node node_;
  Custody custody_;
  CoordinatorLink link_;
  LogShipper logs_;
  std::map<RankKey, RankProcess> processes_;
  ErrandProcesses errands_{node_, custody_, snapshots_};
  SpareProcesses spares_{node_, custody_, gpu_survey_.gpus};
  SurvivorProcesses survivors_{node_};
  WorkFolder work_folder_{node_.info().work_dir(), custody_};
  SessionProcesses sessions_;
  fs::path check_script_;
  StopRequest stop_;
  bool has_told_of_staying_ = false;
  fs::path last_report_;
  Time looked_at_;
  Milliseconds linger_;
  std::optional<Time> lingering_since_;
  Health health_;
};

}  // namespace

bool run_daemon(const DaemonOptions& options) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // if our parent ignored it, exits could not be collected
  raise_descriptor_limit();
  for (const char* program : {"tlrank", "tlkeeper"}) sibling_program(program);
  return Daemon(options, read_access_file(options.config)).run();
}

}  // namespace tlcoord
