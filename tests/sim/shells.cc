// What the daemons do around their cores, with a chance to crash between any two effects.

#include "common/plan/snapshots.h"
#include "tests/sim/world.h"

namespace tlcoord::sim {

void World::start_coordinator() {
  StoredCluster stored{.id = "cluster", .term = ++stored_term_};
  for (const auto& [sequence, job] : stored_jobs_) stored.jobs.push_back(job);
  for (const auto& [name, node] : stored_nodes_) stored.nodes.push_back(node);
  coordinator_.emplace(std::move(stored), Heartbeats(), now_, std::chrono::days(1), [] { return "key"; });
  referee_.check_coordinator(*coordinator_);
  coordinator_paused_until_ = std::min(coordinator_paused_until_, now_);
  coordinate([&](Cluster& cluster, Effects& effects) { cluster.set_quotas(kQuotas, now_, effects); });
}

void World::crash_coordinator() {
  if (!coordinator_) return;
  note("the coordinator crashes");
  coordinator_.reset();
  sessions_.clear();
  after(up_to(7000), [this] { start_coordinator(); });
}

bool World::coordinate(const Event& event) {
  if (!coordinator_ || now_ < coordinator_paused_until_) return false;
  const auto crashes = [this] {
    if (fault(crashes_one_in_)) crash_coordinator();
    return !coordinator_;
  };
  Effects effects;
  try {
    event(*coordinator_, effects);
  } catch (const InputError& refusal) {
    note(refusal.what());
    return false;
  }
  if (crashes()) return false;
  for (const std::string& line : effects.log) note(line);
  for (const std::string& id : effects.store_jobs) {
    const v1::JobRecord& record = coordinator_->job(id).record();
    stored_jobs_[record.sequence()] = record;
  }
  for (const std::string& name : effects.store_nodes) stored_nodes_[name] = coordinator_->node(name);
  referee_.check_coordinator(*coordinator_);
  for (const PlanRequest& request : effects.plans) plan(request);
  for (const PortProbe& each : effects.probes) probe(each);
  for (const std::string& name : effects.send_to) {
    if (crashes()) return false;
    if (!sessions_.contains(name)) continue;
    Machine& machine = machines_.at(name);
    const auto assignment = std::make_shared<v1::Assignment>(coordinator_->assignment_for(name));
    transmit(machine, machine.paused_until, [this, &machine, assignment] {
      if (machine.worker) machine.worker->assigned(*assignment, now_);
      decide(machine);
    });
  }
  return !crashes();
}

void World::plan(const PlanRequest& request) {
  after(up_to(fault(8) ? 3000 : 20), [this, request, term = stored_term_] {
    if (!coordinator_ || term != stored_term_) return;
    if (now_ < coordinator_paused_until_) return plan(request);
    coordinate(
        [&](Cluster& cluster, Effects& effects) { cluster.planned(make_plan(request), now_, effects); });
  });
}

void World::probe(const PortProbe& probe) {
  after(up_to(fault(8) ? 3000 : 20), [this, probe, term = stored_term_] {
    if (!coordinator_ || term != stored_term_) return;
    if (now_ < coordinator_paused_until_) return this->probe(probe);
    const Machine& machine = machines_.at(probe.node);
    const bool is_listening = machine.worker && machine.info.incarnation() == probe.incarnation;
    PortState state =
        is_listening && !machine.has_rejecting_firewall ? PortState::kOpen : PortState::kRefusing;
    if (machine.is_powered_off || now_ < machine.cut_off_until) state = PortState::kSilent;
    coordinate([&](Cluster& cluster, Effects& effects) { cluster.probed(probe, state, now_, effects); });
  });
}

void World::start_worker(Machine& machine) {
  machine.is_powered_off = false;
  machine.info.set_incarnation(std::to_string(++machine.starts));
  machine.worker.emplace(machine.info, std::chrono::seconds(12), now_);
  decide(machine);
}

void World::crash_worker(Machine& machine) {
  if (!machine.worker) return;
  const std::string& name = machine.info.name();
  note(name + " crashes");
  for (const auto& [key, process] : machine.processes) referee_.saw_end(key.attempt);
  machine.worker.reset();
  machine.processes.clear();
  machine.leases.clear();
  machine.snapshots.clear();
  machine.errands.clear();
  machine.unpackings.clear();
  machine.spares.clear();
  machine.survivors.clear();
  referee_.saw_crash(machine.info);
  // A power cut closes no socket.
  machine.is_powered_off = below(2) == 0;
  if (!machine.is_powered_off && sessions_.erase(name) > 0)
    coordinate([&](Cluster& cluster, Effects& effects) { cluster.disconnect(name, now_, effects); });
  after(up_to(below(2) == 0 ? 100 : 9000), [this, &machine] { start_worker(machine); });
}

void World::decide(Machine& machine) {
  for (bool has_news = true; has_news && machine.worker && now_ >= machine.paused_until;) {
    const NodeEffects effects = machine.worker->decide(now_);
    carry_out(machine, effects);
    has_news = !effects.start.empty();
  }
}

void World::carry_out(Machine& machine, const NodeEffects& effects) {
  const auto crashes = [&] {
    if (fault(crashes_one_in_)) crash_worker(machine);
    return !machine.worker;
  };
  if (effects.keep_snapshots) {
    machine.leases = *effects.keep_snapshots;
    const auto is_unleased = [&](const v1::SnapshotShard& shard) {
      return std::none_of(machine.leases.begin(), machine.leases.end(),
                          [&](const v1::SnapshotLease& lease) { return is_kept(shard, lease); });
    };
    if (std::erase_if(machine.snapshots, is_unleased) > 0) machine.worker->holds(machine.snapshots);
  }
  for (const auto& [key, order] : effects.stop) {
    if (crashes()) return;
    signal_rank(machine, key, order);
  }
  for (const SpareKey& key : effects.dismiss_spares) machine.spares.erase(key);
  for (const SpareKey& key : effects.kill_survivors) kill_survivor(machine, key);
  for (const v1::RankStart& start : effects.start) {
    if (crashes()) return;
    start_rank(machine, start);
  }
  for (const v1::RankStart& start : effects.start_spares) {
    machine.spares.emplace(SpareKey::of(start), start);
    v1::FromRank ready;
    ready.set_is_spare_ready(true);
    machine.worker->heard_from_spare(SpareKey::of(start), ready);
  }
  for (const AttemptKey& key : effects.kill_errands) machine.errands.erase(key);
  for (const v1::Errand& errand : effects.start_errands) start_errand(machine, errand);
  for (const v1::SessionOrders& orders : effects.start_sessions) start_unpacking(machine, orders);
  for (const int64_t id : effects.end_sessions) machine.unpackings.erase(id);
  for (const auto& [key, message] : effects.send) {
    if (crashes()) return;
    if (message.has_stack_request()) {
      answer_stack_request(machine, key, message.stack_request());
      continue;
    }
    if (message.abort()) {
      leave_as_survivor(machine, key, false);
      continue;
    }
    Process& process = machine.processes.at(key);
    if (message.rendezvous().values().at("id") != label_of(key.attempt))
      throw Error("a rank met another attempt");
    process.has_met_peers = true;
    if (!task_of(process.start.job()).runs_user_program) continue;
    referee_.saw_program_start(process.start);
    v1::FromRank news;
    news.set_program_pid(1);
    machine.worker->heard(key, news);
  }
  if (!effects.report || crashes()) return;
  transmit(machine, coordinator_paused_until_,
           [this, term = stored_term_, report = std::make_shared<v1::WorkerReport>(*effects.report)] {
             // A worker's first report on a new stream is its newest, so a new coordinator learns nothing
             // outdated.
             if (term != stored_term_ && referee_.steps().is_outdated(*report)) return;
             coordinate([&](Cluster& cluster, Effects& caused) {
               cluster.report(*report, now_, caused);
               referee_.steps().saw_report(*report);
               sessions_.insert(report->node().name());
             });
           });
}

}  // namespace tlcoord::sim
