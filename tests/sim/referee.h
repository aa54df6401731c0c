#pragma once

#include "coordinator/core/cluster.h"
#include "proto/job/command.proto.h"
#include "tests/sim/step_ledger.h"
#include "worker/core/rank_key.h"

namespace tlcoord::sim {

inline const std::array<std::string, 3> kOwners = {"free", "limited", "tight"};
inline const std::string kAdministrator = "administrator";
inline const Quotas kQuotas = {{"limited", 4}, {"tight", 2}};

// Whether the simulated program calls State.commit after each step.
inline bool uses_state(const v1::Job& job) { return job.command().role() == "stateful"; }

inline std::string label_of(const AttemptKey& attempt) {
  return fmt::format("{}/{}", attempt.job, attempt.number);
}

// Knows what really happened, and throws an Error when a core breaks a rule.
class Referee {
 public:
  void saw_acknowledged(const std::string& request, const std::string& job);
  void saw_cancelled(const std::string& job) { jobs_[job].is_cancelled = true; }
  void saw_start(const v1::RankStart& start);
  void saw_step(const AttemptKey& attempt, int64_t step) { attempts_[attempt].step = step; }
  void saw_finish(const AttemptKey& attempt) { attempts_[attempt].has_finished = true; }
  void saw_warm_start(const v1::RankStart& spare, const v1::RankStart& start);
  void saw_program_start(const v1::RankStart& start);
  void saw_resume(const AttemptKey& attempt, int64_t step);
  void saw_live_resume(const AttemptKey& attempt, int64_t step);
  void saw_crash(const v1::NodeInfo& node);
  void saw_bad_gpu(const std::string& node) { nodes_with_bad_gpu_.insert(node); }
  void saw_full_disk() { has_disk_been_full_ = true; }
  void saw_denial() { ++denials_; }
  void saw_forced_drain() { has_forced_drain_ = true; }
  StepLedger& steps() { return steps_; }
  void saw_harm(const AttemptKey& attempt) { attempts_[attempt].is_harmed = true; }
  void saw_end(const AttemptKey& attempt) { attempts_[attempt].has_ended_rank = true; }

  bool has_ended_rank(const AttemptKey& attempt) { return attempts_[attempt].has_ended_rank; }
  bool has_finished(const AttemptKey& attempt) { return attempts_[attempt].has_finished; }

  // Once its state is stored, and so may be seen.
  void check_coordinator(const Cluster& cluster);
  static void check_machine(const v1::NodeInfo& node, const std::vector<const v1::RankStart*>& running);

  // How often each kind of outcome came up, to show that the rules were put to the test.
  std::map<std::string, int> outcomes() const;

 private:
  struct Attempt {
    std::set<int> started_ranks;
    std::optional<int64_t> resumed_step;
    int64_t step = 0;
    std::optional<int64_t> step_when_superseded;
    std::set<std::string> nodes;
    bool is_harmed = false;
    bool has_lost_node = false;
    bool has_resumed_live = false;
    bool has_ended_rank = false;
    bool has_finished = false;
    bool was_preempted = false;
    bool owes_its_steps = false;  // it was preempted, and nothing kept it from saving
    int restarts = 0;
  };
  struct Story {
    bool is_cancelled = false;
    int attempt = 0;
    std::optional<int> attempt_of_program;
    bool has_started_warm = false;
    bool was_preempted = false;
    bool has_named_a_hang = false;
    bool has_lost_node_early = false;
    bool has_waited_for_storage = false;
    std::string progress_from;
    std::optional<v1::JobState> final_state;
    std::set<v1::Cause> causes;
  };

  void check_job(const Job& job);
  static void check_slots(const Cluster& cluster);
  void check_sharing(const Cluster& cluster, const Job& job);
  void check_nodes(const Cluster& cluster);

  std::map<std::string, std::string> acknowledged_;  // jobs, by request
  std::map<std::string, Story> jobs_;
  std::map<AttemptKey, Attempt> attempts_;
  StepLedger steps_;
  bool has_forced_drain_ = false;
  bool has_disk_been_full_ = false;
  std::set<std::string> nodes_with_bad_gpu_;
  std::set<std::string> crashed_workers_;  // each node's name, and then its incarnation
  bool has_set_gpu_aside_ = false;
  int denials_ = 0;
  int lossless_preemptions_ = 0;
};

}  // namespace tlcoord::sim
