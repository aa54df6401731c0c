#include "tests/sim/world.h"

#include <csignal>

#include "proto/job/fault_tolerance.proto.h"
#include "proto/job/train.proto.h"
#include "tests/support/jobs.h"

namespace tlcoord::sim {
namespace {

using namespace std::chrono_literals;

constexpr Milliseconds kStorm = 20s;
constexpr Milliseconds kCalmLimit = 2h;  // a hang in the first step has a long deadline

// Any two of the smallest machines can hold any of these.
const std::vector<v1::Job>& job_kinds() {
  static const std::vector<v1::Job> kinds = [] {
    std::vector<v1::Job> jobs;
    for (const char* layout : {"parallel={}", "parallel={dp: 2}", "parallel={pp: 3}",
                               "parallel={dp: 2, tp: 2}", "resources.world_size={min: 1, max: 6}"}) {
      for (const char* device : {"resources.device=cpu", "resources.device=cuda"})
        jobs.push_back(
            test::small_job({layout, device, "resources.threads_per_rank=1",
                             "fault_tolerance={grace_period: 2s, progress_timeout: {start: 5m}}"}));
    }
    for (const char* restarts : {"fault_tolerance.max_restarts=0", "fault_tolerance.max_restarts=3"}) {
      jobs.insert(jobs.end(), 2,
                  test::command_job({restarts, "resources.world_size=2", "resources.ranks_per_node=1",
                                     "resources.device=cpu", "fault_tolerance.grace_period=2s",
                                     "fault_tolerance.progress_timeout={start: 5m, step: 1m}"}));
    }
    for (const char* restarts : {"fault_tolerance.max_restarts=0", "fault_tolerance.max_restarts=3"}) {
      jobs.insert(jobs.begin(),
                  test::command_job({restarts, "upload=true", "resources.world_size=2",
                                     "resources.device=cuda", "fault_tolerance.grace_period=2s",
                                     "fault_tolerance.progress_timeout={start: 5m, step: 1m}"}));
    }
    for (v1::Job job : {jobs.back(), jobs[jobs.size() - 3]}) {
      job.mutable_command()->set_role("stateful");
      jobs.insert(jobs.end(), 2, job);
    }
    return jobs;
  }();
  return kinds;
}

}  // namespace

World::World(uint64_t seed)
    : random_(seed), message_faults_one_in_(4 << below(6)), crashes_one_in_(60 << below(8)) {
  for (int index = 3 + below(2); index > 0; --index) {
    v1::NodeInfo& info = machines_[fmt::format("n{}", index)].info;
    info.set_name(fmt::format("n{}", index));
    info.set_identity(info.name());
    machines_.at(info.name()).has_rejecting_firewall = index == 2;
    info.set_runs_checks(true);
    info.set_cpu_slots(2 + below(3));
    info.set_cpu_cores(info.cpu_slots());
    info.set_memory_bytes(1 << 30);
    info.set_snapshot_memory_bytes(below(8) == 0 ? 1 << 20 : 1 << 30);
    for (int id = 0; id < 2; ++id) {
      v1::Gpu& gpu = *info.add_gpus();
      gpu.set_id(id);
      gpu.set_selector(std::to_string(id));
      gpu.set_memory_bytes(int64_t{80} << 30);
    }
  }
}

void World::run() {
  start_coordinator();
  for (auto& [name, machine] : machines_) start_worker(machine);
  unanswered_submits_ = 2 + below(4);
  for (int number = 0; number < unanswered_submits_; ++number)
    after(up_to(10'000), [this, number] { submit(number); });
  for (int strikes = below(12); strikes > 0; --strikes) after(up_to(kStorm.count()), [this] { strike(); });
  every(250ms, [this] {
    if (now_ >= coordinator_paused_until_)
      coordinate([&](Cluster& cluster, Effects& effects) { cluster.tick(now_, effects); });
  });
  every(400ms, [this] { advance_ranks(); });
  run_until(now_ + kStorm, [] { return false; });

  note("the faults stop");
  is_stormy_ = false;
  every(5s, [this] {
    for (const auto& [name, node] : std::map(stored_nodes_)) {
      v1::DrainRequest request;
      request.set_node(name);
      if (node.drained())
        coordinate([&](Cluster& cluster, Effects& effects) { cluster.drain(request, now_, effects); });
    }
  });
  run_until(now_ + kCalmLimit, [this] { return is_at_rest(); });
  if (!is_at_rest()) throw Error("a job never ended, or left a process, a spare or a snapshot behind");
}

bool World::is_at_rest() const {
  return unanswered_submits_ == 0 &&
         std::all_of(stored_jobs_.begin(), stored_jobs_.end(),
                     [](const auto& job) { return is_final(job.second.state()); }) &&
         std::all_of(machines_.begin(), machines_.end(), [](const auto& each) {
           return each.second.processes.empty() && each.second.snapshots.empty() &&
                  each.second.spares.empty() && each.second.survivors.empty();
         });
}

void World::after(Milliseconds delay, std::function<void()> action) {
  agenda_.emplace(now_ + delay, std::move(action));
}

void World::every(Milliseconds period, const std::function<void()>& action) {
  after(period, [=, this] {
    action();
    every(period, action);
  });
}

void World::run_until(Time end, const std::function<bool()>& is_done) {
  while (agenda_.begin()->first < end && !is_done()) {
    const auto next = agenda_.extract(agenda_.begin());
    now_ = next.key();
    next.mapped()();
  }
}

void World::transmit(Machine& machine, const Time& receiver_paused_until,
                     const std::function<void()>& arrive) {
  if (now_ < machine.cut_off_until || fault(message_faults_one_in_)) return;
  for (int copies = fault(message_faults_one_in_) ? 2 : 1; copies > 0; --copies) {
    after(up_to(fault(message_faults_one_in_) ? 8000 : 10), [this, arrive, &receiver_paused_until] {
      now_ < receiver_paused_until ? static_cast<void>(agenda_.emplace(receiver_paused_until, arrive))
                                   : arrive();
    });
  }
}

void World::note(const std::string& text) {
  history_.push_back(fmt::format("{:9.3f} {}", to_seconds(now_ - Time(1h)), text));
}

// A client repeats its request until it has an answer.
void World::submit(int number) {
  std::mt19937_64 own(number + 7 * crashes_one_in_ + 131 * message_faults_one_in_ +
                      machines_.at("n1").info.cpu_slots());
  v1::SubmitRequest request;
  request.set_request_id(std::to_string(number));
  request.set_wait_for_workers(true);
  v1::Job& job = *request.mutable_job() = job_kinds()[own() % job_kinds().size()];
  job.set_output(fmt::format("/out/{}", number));
  job.set_priority(static_cast<int>(own() % 2));
  if (!task_of(job).runs_user_program) {
    job.mutable_train()->set_steps(static_cast<int>(2 + own() % 24));
    job.mutable_fault_tolerance()->set_max_restarts(
        static_cast<int>(own() % 2 == 0 ? own() % 2 : own() % 12));
  }
  const User owner{kOwners[own() % kOwners.size()]};
  if (number > 0 && own() % 8 == 0 && !stored_jobs_.empty()) job.add_after("job-1");
  std::string id;
  bool is_refused = false;
  if (!coordinate([&](Cluster& cluster, Effects& effects) {
        try {
          id = cluster
                   .submit(request, make_plan(cluster.plan_request_for(request, owner).value()), owner, now_,
                           effects)
                   .job();
        } catch (const JobError& error) {
          if (error.key() != "after") throw;
          is_refused = true;
        }
      }))
    return after(1s, [this, number] { submit(number); });
  if (!is_refused) referee_.saw_acknowledged(request.request_id(), id);
  if (fault(4)) return after(up_to(3000), [this, number] { submit(number); });
  --unanswered_submits_;
}

void World::drain(const std::string& node, bool is_forced) {
  v1::DrainRequest request;
  request.set_node(node);
  request.set_drained(true);
  request.set_is_forced(is_forced);
  if (is_forced) referee_.saw_forced_drain();
  coordinate([&](Cluster& cluster, Effects& effects) { cluster.drain(request, now_, effects); });
}

// By anyone, so often by one who has no right to.
void World::cancel_any() {
  const std::string id = job_id(1 + below(static_cast<int>(stored_jobs_.size())));
  const User user =
      below(3) == 0 ? User{kAdministrator, UserRole::kAdmin} : User{kOwners[below(kOwners.size())]};
  try {
    if (coordinate([&](Cluster& cluster, Effects& effects) { cluster.cancel(id, user, now_, effects); }))
      referee_.saw_cancelled(id);
  } catch (const DeniedError& error) {
    note(error.what());
    referee_.saw_denial();
  }
}

void World::strike() {
  Machine& machine = std::next(machines_.begin(), below(static_cast<int>(machines_.size())))->second;
  const std::string& name = machine.info.name();
  const int kind = below(11);
  if (kind == 0) {
    crash_coordinator();
  } else if (kind == 1) {
    crash_worker(machine);
  } else if (kind == 2) {
    note("the coordinator pauses");
    coordinator_paused_until_ = now_ + up_to(15'000);
  } else if (kind == 3) {
    note(name + " pauses");
    machine.paused_until = now_ + up_to(15'000);
    for (const auto& [key, process] : machine.processes) referee_.saw_harm(key.attempt);
  } else if (kind == 4) {
    note(name + " is cut off from the coordinator");
    machine.cut_off_until = now_ + up_to(15'000);
  } else if (kind == 5 && stored_nodes_.contains(name)) {
    drain(name, below(4) == 0);
  } else if (kind == 9) {
    note("the disk fills up");
    disk_full_until_ = now_ + up_to(30'000);
    referee_.saw_full_disk();
  } else if (kind == 6 && !stored_jobs_.empty()) {
    cancel_any();
  } else if (kind == 10) {
    note(name + " begins to corrupt data");
    machine.is_faulty_until = now_ + up_to(120'000);
    referee_.saw_bad_gpu(name);
    coordinate([&](Cluster& cluster, Effects& effects) { cluster.check({}, now_, effects); });
  } else if (kind == 8 && !machine.survivors.empty()) {
    kill_survivor(machine, machine.survivors.begin()->first);
  } else if (!machine.processes.empty()) {
    auto& [key, process] =
        *std::next(machine.processes.begin(), below(static_cast<int>(machine.processes.size())));
    note(fmt::format("rank {} of {} {}", key.rank, key.attempt.job, kind == 7 ? "hangs" : "is killed"));
    referee_.saw_harm(key.attempt);
    process.is_hung = true;
    v1::RankExit exit;
    exit.set_signal(SIGKILL);
    if (kind != 7) end_rank(machine, key, exit);
  }
}

}  // namespace tlcoord::sim
