#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "common/base/hash.h"
#include "coordinator/core/cluster_view.h"
#include "coordinator/core/health_checks.h"
#include "coordinator/core/job.h"
#include "coordinator/core/node_table.h"
#include "coordinator/core/scheduler.h"
#include "coordinator/core/usage.h"
#include "coordinator/core/user.h"

namespace tlcoord {

struct Heartbeats {
  Milliseconds interval{1000};
  Milliseconds timeout{5000};
};

// What outlives the coordinator's process.
struct StoredCluster {
  std::string id;
  int64_t term = 0;
  std::vector<v1::JobRecord> jobs;
  std::vector<v1::NodeRecord> nodes;
  int64_t last_sequence = 0;  // the highest that any job may have had, even one not in `jobs`
  bool is_restored = false;   // from a backup
};

// The coordinator's state, and every decision that it makes; the Scheduler makes those about placement. It
// has no socket, thread, clock or disk: events come in with the time, counted from Unix's epoch, and what
// must be done goes out as Effects. An event that throws has changed nothing.
class Cluster {
 public:
  Cluster(
      StoredCluster stored, Heartbeats heartbeats, Time now, Milliseconds retention = std::chrono::days(30),
      std::function<std::string()> make_key = [] { return random_hex(4); });

  // Submissions, in cluster_submissions.cc.
  // What to plan before `submit`. Nothing if a worker must first read the model's config.json.
  std::optional<PlanRequest> plan_request_for(const v1::SubmitRequest& request, const User& user) const;
  // A refusal is a JobError.
  v1::SubmitReply submit(const v1::SubmitRequest& request, const std::optional<PlanResult>& planned,
                         const User& user, Time now, Effects& effects);

  void planned(const PlanResult& result, Time now, Effects& effects);
  void set_quotas(const Quotas& quotas, Time now, Effects& effects);

  // These throw as `job_for` does.
  void signal(const v1::SignalRequest& request, const User& user, Effects& effects);
  void cancel(const std::string& job, const User& user, Time now, Effects& effects, int stop_signal = 0);
  // See Job::ask_for_stacks.
  int64_t ask_for_stacks(const std::string& job, const User& user, Time now, Effects& effects);

  // What administrators do with nodes, in cluster_nodes.cc.
  void drain(const v1::DrainRequest& request, Time now, Effects& effects);
  void remove_nodes(const v1::NodesRequest& request, Time now, Effects& effects);
  // Returns the nodes that will be checked.
  std::vector<std::string> check(const v1::NodesRequest& request, Time now, Effects& effects);
  // Whether those checks are over, along with any that they have led to.
  bool has_checked(const std::vector<std::string>& names) const;
  v1::NodeList check_results(const std::vector<std::string>& names) const;

  // Sessions, in cluster_sessions.cc. They are not stored, and each lasts until it is closed. Opening one
  // returns its id.
  int64_t open_exec(const v1::SessionOrders& request, const User& user, Effects& effects);
  int64_t open_download(const std::string& job, const v1::JobFolder& folder,
                        const v1::DownloadOrders& download, const User& user, Effects& effects);
  void close_session(int64_t id, Effects& effects);
  // The folder whose files a node needs before it starts an uploaded job's ranks, if there is one within
  // reach.
  std::optional<v1::JobFolder> choose_folder_to_fetch(const v1::SessionOrders& unpacking, Effects& effects);

  // A heartbeat. Throws an InputError if another live worker has the name.
  void report(const v1::WorkerReport& report, Time now, Effects& effects);
  void disconnect(const std::string& node, Time now, Effects& effects);
  void tick(Time now, Effects& effects);
  // The answer to one of Effects::probes, in cluster_probes.cc.
  void probed(const PortProbe& probe, PortState state, Time now, Effects& effects);
  // Until this is called, a job that sets monitoring.interval gets a notice that nothing samples it.
  void note_monitor() { has_monitor_ = true; }

  const std::string& id() const { return id_; }
  v1::Assignment assignment_for(const std::string& node);
  // By id, or else the newest with that name. Throws an InputError if there is none.
  const Job& job(const std::string& id_or_name) const;
  // The same, but a name stands for the user's own job if they have one. Throws a DeniedError if they lack
  // the right.
  const Job& job_for(const User& user, Right right, const std::string& id_or_name) const;
  const Job* find_job(const std::string& id) const { return find_job_in(jobs_, id); }
  const std::map<int64_t, Job>& jobs() const { return jobs_; }
  const EngagedJobs& engaged_jobs() const { return engaged_; }
  const Quotas& quotas() const { return quotas_; }
  // Counts the jobs that were on record as this coordinator started, and all since.
  UseByOwner use_by_owner(Time now) const;
  bool has_node(const std::string& name) const { return nodes_.by_name.contains(name); }
  const v1::NodeRecord& node(const std::string& name) const { return nodes_.by_name.at(name).record; }
  bool is_connected(const std::string& node) const { return nodes_.by_name.at(node).connected; }
  v1::NodeList nodes() const;

 private:
  struct Session {
    std::string node;
    std::string incarnation;
    std::string user;
    v1::SessionOrders orders;
  };

  Job& change(const Job& job) { return jobs_.at(job.record().sequence()); }
  Job* active_job(const std::string& id);
  Job& remember(Job job);
  Job* launched_by_others(const v1::SubmitRequest& request, const std::string& owner, Time now);
  void resolve_awaited_jobs(const User& user, v1::JobRecord& record) const;
  void refuse_if_full_or_clashing(const v1::JobRecord& record) const;
  void refuse_if_unpreparable(const Job& job) const;
  int64_t open_session(const Job& job, const std::string& node, v1::SessionOrders orders, const User& user,
                       Effects& effects);
  void conclude_checks(Time now, Effects& effects);
  void probe_missing_nodes(const Job& job, Effects& effects);
  void retire_ended_jobs(Scheduler& scheduler, Time now, Effects& effects);
  void index_engaged_jobs();
  void forget_old_jobs(Time now, Effects& effects);
  void note_unknown_attempts(const v1::WorkerReport& report);
  void refuse_if_name_is_taken(const v1::NodeInfo& info) const;
  bool observe(const v1::WorkerReport& report, Time now, Effects& effects);
  bool register_node(const v1::NodeInfo& info, Time now, Effects& effects);
  void lose_node(KnownNode& node, const std::string& reason, Time now, Effects& effects);

  ClusterView view() const { return {id_, nodes_, jobs_, engaged_}; }
  void schedule(Time now, Effects& effects);

  std::string id_;
  int64_t term_;
  Heartbeats heartbeats_;
  Milliseconds retention_;
  std::function<std::string()> make_key_;
  HealthChecks health_;
  Quotas quotas_;
  bool has_monitor_ = false;
  bool is_restored_;
  int64_t last_sequence_;
  int64_t assignments_ = 0;
  Time last_tick_;
  Time last_pass_;
  std::optional<int64_t> schedule_at_ms_;              // see Scheduler::next_pass_ms
  std::set<std::pair<int64_t, int64_t>> finished_;     // time and sequence
  std::map<std::string, int64_t> sequence_by_launch_;  // the newest
  NodeTable nodes_;
  std::map<int64_t, Job> jobs_;  // by sequence
  std::map<std::string, int64_t> sequence_by_request_;
  std::vector<Job*> active_;  // oldest first; finished jobs leave at the next scheduling
  EngagedJobs engaged_;       // likewise
  std::map<std::string, EngagedJobs> engaged_by_node_;
  UseByOwner use_of_ended_jobs_;
  int64_t oldest_kept_job_ = 0;  // see v1::Assignment
  std::map<int64_t, Session> sessions_;
  int64_t sessions_opened_ = 0;
};

}  // namespace tlcoord
