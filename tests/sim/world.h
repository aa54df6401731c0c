#pragma once

#include <functional>
#include <random>

#include "coordinator/core/cluster.h"
#include "tests/sim/referee.h"
#include "worker/core/node.h"

namespace tlcoord::sim {

// The real cores of a coordinator and some workers, among simulated ranks, disks, clocks and networks. All
// that happens follows from the seed.
class World {
 public:
  explicit World(uint64_t seed);

  // Faults first, then calm, in which every job must end. Throws an Error for a broken rule.
  void run();

  const std::vector<std::string>& history() const { return history_; }
  const Referee& referee() const { return referee_; }

 private:
  struct Process {
    v1::RankStart start;
    bool has_met_peers = false;
    bool is_hung = false;
    bool is_stopping = false;
    bool has_asked_for_spare = false;
    bool has_committed = false;  // a program that uses State
    bool has_resumed = false;
    int64_t step = 0;
    int64_t held_step = 0;  // of the state in its own memory
  };
  struct Machine {
    v1::NodeInfo info;
    std::optional<Node> worker;
    int starts = 0;
    Time paused_until;
    Time cut_off_until;
    bool is_powered_off = false;
    bool has_rejecting_firewall = false;
    std::map<RankKey, Process> processes;
    std::vector<v1::SnapshotLease> leases;
    std::vector<v1::SnapshotShard> snapshots;
    std::set<AttemptKey> errands;
    std::set<int64_t> unpackings;
    std::set<std::string> unpacked;  // folders
    Time is_faulty_until;            // GPU 0 then corrupts data
    std::map<SpareKey, v1::RankStart> spares;
    std::map<SpareKey, Process> survivors;
  };
  // A job's output folder.
  struct Folder {
    int newest_attempt = -1;  // which has claimed it
    int64_t start_step = 0;   // of that attempt
    int64_t checkpoint_step = 0;
  };
  using Gang = std::vector<std::pair<Machine*, Process*>>;
  using Event = std::function<void(Cluster&, Effects&)>;

  // world.cc: time, the network and the faults.
  int below(int limit) { return static_cast<int>(random_() % limit); }
  bool fault(int one_in) { return is_stormy_ && below(one_in) == 0; }
  Milliseconds up_to(int ms) { return Milliseconds(1 + below(ms)); }
  void after(Milliseconds delay, std::function<void()> action);
  void every(Milliseconds period, const std::function<void()>& action);
  void run_until(Time end, const std::function<bool()>& is_done);
  void transmit(Machine& machine, const Time& receiver_paused_until, const std::function<void()>& arrive);
  void note(const std::string& text);
  void strike();
  void drain(const std::string& node, bool is_forced);
  void submit(int number);
  void cancel_any();
  bool is_at_rest() const;

  // shells.cc: what the daemons do around their cores.
  void start_coordinator();
  void crash_coordinator();
  // Returns whether the caller got an answer.
  bool coordinate(const Event& event);
  void plan(const PlanRequest& request);
  void probe(const PortProbe& probe);
  void start_worker(Machine& machine);
  void crash_worker(Machine& machine);
  void decide(Machine& machine);
  void carry_out(Machine& machine, const NodeEffects& effects);

  // errands.cc
  void start_errand(Machine& machine, const v1::Errand& errand);
  v1::CheckResult check(const Machine& machine, const v1::CheckOrders& orders) const;
  void start_unpacking(Machine& machine, const v1::SessionOrders& orders);
  v1::ErrandResult save(const v1::Errand& errand);
  void write_checkpoint(const std::string& job, int64_t step);
  bool is_disk_full() const { return now_ < disk_full_until_; }

  // ranks.cc
  void start_rank(Machine& machine, const v1::RankStart& start);
  void signal_rank(Machine& machine, const RankKey& key, const v1::Stop& order);
  void answer_stack_request(Machine& machine, const RankKey& key, const v1::StackRequest& request);
  void end_rank(Machine& machine, const RankKey& key, const v1::RankExit& exit);
  void leave_as_survivor(Machine& machine, const RankKey& key, bool has_lost_peer);
  void kill_survivor(Machine& machine, const SpareKey& key);
  void resume(const Gang& gang);
  void advance_ranks();
  void take_step(const Gang& gang);
  void save_and_end(const Gang& gang, bool is_finished);
  void take_snapshot(Machine& machine, const Process& process);

  std::mt19937_64 random_;
  Time now_{std::chrono::hours(1)};
  bool is_stormy_ = true;
  int message_faults_one_in_;
  int crashes_one_in_;
  std::multimap<Time, std::function<void()>> agenda_;
  std::vector<std::string> history_;
  Referee referee_;

  std::optional<Cluster> coordinator_;
  Time coordinator_paused_until_;
  std::set<std::string> sessions_;
  int64_t stored_term_ = 0;
  std::map<int64_t, v1::JobRecord> stored_jobs_;
  std::map<std::string, v1::NodeRecord> stored_nodes_;
  std::map<std::string, Machine> machines_;
  std::map<std::string, Folder> folders_;  // by job
  Time disk_full_until_;
  int unanswered_submits_ = 0;
};

}  // namespace tlcoord::sim
