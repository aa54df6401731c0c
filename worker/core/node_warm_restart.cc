// A worker's decisions on the processes that make a restart warm: spares and survivors.
#include <algorithm>
#include <csignal>

#include <fmt/format.h>
#include "common/base/gpus.h"
#include "common/base/units.h"
#include "common/plan/memory.h"
#include "common/spec/job_check.h"
#include "common/spec/task.h"
#include "proto/job/resources.proto.h"
#include "worker/core/node.h"

namespace tlcoord {
namespace {

// For a healthy rank to finish a kernel, abort its communicators and end its threads. NCCL takes longer, and
// a rank on a GPU costs more to replace.
constexpr Milliseconds kTimeToAbortOnCpus{3000};
constexpr Milliseconds kTimeToAbortOnGpus{10'000};
// How long a start waits for a killed survivor to exit before the user is warned.
constexpr Milliseconds kTimeToExit{10'000};
// So that starting a spare takes no time from a recovery, and short jobs start none.
constexpr Milliseconds kRunBeforeSpares{1000};
// An estimate of the GPU memory that a spare takes: its CUDA context and cuBLASLt handle.
constexpr int64_t kGpuContextBytes = int64_t{1} << 30;

bool has_room_for_context(const v1::RankStart& start, const v1::NodeInfo& node) {
  if (start.gpus().empty()) return false;
  const auto gpu = std::ranges::find(node.gpus(), start.gpus(start.local_rank()), &v1::Gpu::selector);
  int64_t room = usable_gpu_memory(gpu->memory_bytes());
  if (const int64_t limit = start.job().resources().max_memory_per_device_bytes(); limit > 0)
    room = std::min(room, limit);
  return device_memory_needed(start.plan()) + kGpuContextBytes <= room;
}

}  // namespace

v1::RankStart Node::start_of_spare(const Attempt& attempt, int rank) const {
  v1::RankStart next = start_of(attempt.assignment, rank);
  next.mutable_attempt()->set_number(next.attempt().number() + 1);
  next.clear_snapshots();
  return next;
}

void Node::ask_for_python_spare(const RankKey& key, const std::string& imports_file) {
  const Attempt& attempt = attempts_.at(key.attempt);
  if (goal_of(attempt) != v1::GOAL_RUN) return;
  v1::RankStart next = start_of_spare(attempt, key.rank);
  next.set_imports_file(imports_file);
  spares_.ask_for(std::move(next));
}

// Once in an attempt, so that a spare that cannot start is not tried again and again.
void Node::ask_for_engine_spares(Attempt& attempt, Time now) {
  const v1::Job& job = attempt.assignment.job();
  if (task_of(job).runs_user_program || !jobs_with_spares_.contains(attempt.assignment.id().job()) ||
      now - attempt.started_at < kRunBeforeSpares)
    return;
  for (auto& [number, rank] : attempt.ranks) {
    const bool is_running = rank.report.progress().phase() != v1::PHASE_START && !rank.report.has_exit();
    if (!is_running || std::exchange(rank.has_asked_for_spare, true)) continue;
    v1::RankStart next = start_of_spare(attempt, number);
    next.set_engine_spare(has_room_for_context(next, info_) ? v1::ENGINE_SPARE_WITH_GPU_CONTEXT
                                                            : v1::ENGINE_SPARE_WITH_LIBRARIES);
    spares_.ask_for(std::move(next));
  }
}

void Node::heard_from_spare(const SpareKey& key, const v1::FromRank& message) {
  if (message.has_notice()) notify_job(key.job, message.notice());
  if (message.has_is_spare_ready()) spares_.set_ready(key, message.is_spare_ready());
  must_report_ = true;
}

void Node::saw_spare_memory(const SpareKey& key, int64_t bytes) {
  if (spares_.saw_memory(key, bytes)) return;
  notify_job(
      key.job,
      fmt::format("restarts on {} are cold, since its spares need more than its worker's --spare-memory, {}",
                  info_.name(), format_size(spares_.limit_bytes())));
}

void Node::notify_job(const std::string& job, const std::string& notice) {
  for (auto& [key, attempt] : attempts_) {
    if (key.job == job) attempt.add_notice(notice);
  }
}

bool Node::may_have_survivors(const Attempt& attempt) const {
  const v1::AttemptAssignment& assignment = attempt.assignment;
  return attempt.is_assigned && assignment.has_failed() && !task_of(assignment.job()).runs_user_program &&
         jobs_with_spares_.contains(assignment.id().job()) && !info_.leaving();
}

void Node::abort(const AttemptKey& key, Attempt& attempt, Time now, NodeEffects& effects) {
  if (!attempt.abort_deadline)
    attempt.abort_deadline =
        now + (attempt.assignment.gpu_ids().empty() ? kTimeToAbortOnCpus : kTimeToAbortOnGpus);
  const bool is_late = now >= *attempt.abort_deadline;
  if (!is_late) next_decision_ = std::min(next_decision_, *attempt.abort_deadline);
  for (auto& [number, rank] : attempt.ranks) {
    const bool is_culprit = attempt.assignment.has_culprit() && attempt.assignment.culprit() == number;
    if (is_late || is_culprit || attempt.is_paused || rank.clock.activity().suspended_ms() > 0) {
      kill({key, number}, rank, effects);
    } else if (!rank.report.has_exit() && !std::exchange(rank.is_told_to_abort, true)) {
      effects.send.emplace_back(RankKey{key, number}, v1::ToRank()).second.set_abort(true);
    }
  }
}

std::optional<SpareKey> Node::survived(const RankKey& key, v1::RankExit exit) {
  const Rank& rank = rank_at(key);
  if (rank.stop_sent.signal() == SIGKILL || rank.is_over_memory) return std::nullopt;
  // Without a reason of its own, it has left only because it was told to.
  exit.set_killed_by_worker(!rank.exit_reason);
  exited(key, std::move(exit));
  v1::RankStart last = start_of(attempts_.at(key.attempt).assignment, key.rank);
  SpareKey survivor = SpareKey::of(last);
  survivors_.add(std::move(last));
  return survivor;
}

// Returns whether no process that has been dismissed still holds a device.
bool Node::make_way_for(Attempt& attempt, Time now) {
  std::vector<v1::RankStart> ranks_here;
  for (const auto& [key, each] : attempts_) {
    for (int local = 0; local < each.assignment.rank_count(); ++local)
      ranks_here.push_back(start_of(each.assignment, each.assignment.first_rank() + local));
  }
  spares_.free_gpus_except_for(ranks_here);
  if (survivors_.make_way_for(ranks_here)) return true;
  if (!attempt.held_up_since) attempt.held_up_since = now;
  if (now - *attempt.held_up_since >= kTimeToExit) {
    attempt.add_notice(
        fmt::format("warning: {} cannot start ranks until a rank that was killed there has exited. It may be "
                    "stuck in a driver; drain the node to move the job",
                    info_.name()));
  }
  return false;
}

void Node::decide_on_warm_processes(Time now, NodeEffects& effects) {
  const std::set<std::string> none;
  spares_.keep_only(info_.leaving() ? none : jobs_with_spares_);
  const bool is_orphaned = now - last_assigned_ >= orphan_timeout_;
  if (is_orphaned) spares_.free_gpus_except_for({});
  spares_.decide(effects.start_spares, effects.dismiss_spares);
  survivors_.keep_only(info_.leaving() || is_orphaned ? none : jobs_with_spares_);
  survivors_.decide(effects.kill_survivors);
  // A survivor keeps its GPU memory. A health check must know, or it would blame the GPU for having too
  // little free memory.
  for (v1::Errand& errand : effects.start_errands) {
    if (!errand.has_check()) continue;
    for (v1::CheckOrders::Gpu& gpu : *errand.mutable_check()->mutable_gpus()) {
      if (survivors_.holds_gpu(gpu.selector())) gpu.set_is_in_use(true);
    }
  }
}

}  // namespace tlcoord
