#pragma once

#include <csignal>

#include "coordinator/core/cluster.h"
#include "coordinator/core/job_status.h"
#include "proto/errand.proto.h"
#include "proto/job/data.proto.h"
#include "tests/support/jobs.h"

// Plays the workers and clients of a coordinator's core.
namespace tlcoord::test {

using namespace std::chrono_literals;

inline v1::RankExit killed(bool by_worker = false) {
  v1::RankExit exit;
  exit.set_signal(SIGKILL);
  exit.set_killed_by_worker(by_worker);
  return exit;
}

inline v1::RankExit exit_reason(v1::ExitReason::Kind kind) {
  v1::RankExit exit;
  exit.set_code(1);
  exit.mutable_exit_reason()->set_kind(kind);
  return exit;
}

class Transcript {
 public:
  void join(const std::string& name, int slots, int64_t memory = int64_t{1} << 30,
            int64_t snapshot_memory = 0) {
    v1::NodeInfo& info = nodes[name];
    info.set_name(name);
    info.set_incarnation("first");
    info.set_cpu_slots(slots);
    info.set_cpu_cores(slots);
    info.set_memory_bytes(memory);
    info.set_snapshot_memory_bytes(snapshot_memory);
    report(name, {});
  }

  void join_with_gpus(const std::string& name, int gpus) {
    for (int id = 0; id < gpus; ++id) {
      v1::Gpu& gpu = *nodes[name].add_gpus();
      gpu.set_id(id);
      gpu.set_memory_bytes(int64_t{80} << 30);
    }
    join(name, 1, int64_t{1} << 40);
  }

  // A program on that many GPUs.
  std::string submit_as(const std::string& owner, int gpus, std::vector<std::string> overrides = {}) {
    overrides.insert(overrides.begin(),
                     {"resources.device=cuda", fmt::format("resources.world_size={}", gpus)});
    v1::SubmitRequest request;
    *request.mutable_job() = command_job(overrides);
    const User before = std::exchange(user, User{owner});
    std::string id = send(request);
    user = before;
    return id;
  }

  // All ranks exit: by themselves, or as they were told to.
  void finish(const std::string& job) {
    const v1::RankExit how = cluster.job(job).is_stopping() ? killed(true) : v1::RankExit();
    for (int rank = status(job).ranks_size() - 1; rank >= 0; --rank) exit(job, rank, how);
  }

  std::string submit(std::vector<std::string> overrides, const std::string& request_id = "") {
    overrides.insert(overrides.begin(), "resources.threads_per_rank=1");
    v1::SubmitRequest request;
    request.set_request_id(request_id);
    *request.mutable_job() = small_job(overrides);
    return send(request);
  }

  std::string send(const v1::SubmitRequest& request) {
    const std::optional<PlanRequest> to_plan = cluster.plan_request_for(request, user);
    std::string id =
        cluster
            .submit(request, to_plan ? std::optional(make_plan(*to_plan)) : std::nullopt, user, now, effects)
            .job();
    settle();
    return id;
  }

  void cancel(const std::string& job) {
    cluster.cancel(job, user, now, effects);
    settle();
  }

  // Makes the plans that the core has asked for, and does its errands.
  void settle() {
    for (const PlanRequest& request : std::exchange(effects.plans, {}))
      cluster.planned(make_plan(request), now, effects);
    if (!effects.plans.empty()) settle();
    for (const auto& [sequence, job] : cluster.jobs()) {
      const v1::ErrandRecord& errand = job.record().errand();
      if (!job.record().has_errand()) continue;
      v1::WorkerReport news;
      v1::ErrandReport& done = *news.add_errands();
      done.mutable_id()->set_cluster("cluster");
      done.mutable_id()->set_job(job.id());
      done.mutable_id()->set_number(job.record().errands());
      done.mutable_result()->set_outcome(v1::ErrandResult::DONE);
      done.mutable_result()->set_checkpoint_step(0);
      done.mutable_result()->mutable_preparation()->set_sequence_length(job.spec().data().sequence_length());
      return report(std::string(errand.node()), news);
    }
  }

  void report(const std::string& node, v1::WorkerReport report) {
    *report.mutable_node() = nodes.at(node);
    cluster.report(report, now, effects);
    settle();
  }

  void exit(const std::string& job, int rank, const v1::RankExit& how, int attempt = -1) {
    v1::RankReport report;
    *report.mutable_exit() = how;
    tell(job, rank, report, attempt);
  }

  void tell(const std::string& job, int rank, v1::RankReport own, int attempt = -1) {
    v1::WorkerReport news;
    v1::AttemptReport& part = *news.add_attempts();
    part.mutable_id()->set_cluster("cluster");
    part.mutable_id()->set_job(job);
    part.mutable_id()->set_number(attempt >= 0 ? attempt : status(job).attempt());
    own.set_rank(rank);
    *part.add_ranks() = own;
    report(status(job).ranks(rank).node(), news);
  }

  // Time passes, with heartbeats from all nodes but `silent`.
  void pass(Milliseconds time, const std::string& silent = "") {
    for (const Time end = now + time; now < end;) {
      now += std::min<Milliseconds>(time, 500ms);
      for (const auto& [name, info] : nodes) {
        if (name != silent) report(name, {});
      }
      cluster.tick(now, effects);
      settle();
    }
  }

  v1::JobStatus status(const std::string& job) const { return status_for(user, cluster.job(job)); }
  std::string state(const std::string& job) const { return name_of(status(job).state()); }
  std::string placement(const std::string& job) const {
    const v1::JobStatus current = status(job);
    std::string names;
    for (const v1::RankStatus& rank : current.ranks()) names += rank.node();
    return names;
  }

  User user{"someone", UserRole::kAdmin};
  Time now{1h};
  Effects effects;
  Cluster cluster{{.id = "cluster", .term = 1}, {}, now};
  std::map<std::string, v1::NodeInfo> nodes;
};

}  // namespace tlcoord::test
