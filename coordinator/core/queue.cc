#include "coordinator/core/queue.h"

#include <algorithm>

#include "common/spec/job_check.h"
#include "proto/job.proto.h"

namespace tlcoord {
namespace {

constexpr Milliseconds kLongestWaitForTurn = std::chrono::hours(6);
constexpr double kSecondsChargedAhead = 3600;

bool is_unstoppable(const Job& job) { return job.holds_slots() && !is_restartable(job.spec()); }

// `jobs` are one owner's, in the order in which they get the quota.
void apply_quota(std::vector<RankedJob>& jobs, int quota) {
  int held = 0;
  int promised = 0;  // to waiting jobs. That takes nothing from a job that runs
  bool is_line_blocked = false;
  for (RankedJob& each : jobs) {
    const Job& job = *each.job;
    const int needed = devices_needed(job.record()).gpus;
    if (needed == 0) continue;
    each.gpus_left = std::max(0, quota - held - (job.holds_slots() ? 0 : promised));
    const bool must_fit = job.is_waiting() && !is_restartable(job.spec());
    // A small job that cannot be preempted must not keep taking the quota that a larger one waits for.
    each.standing.is_within_quota =
        is_unstoppable(job) || (needed <= each.gpus_left && !(must_fit && is_line_blocked));
    is_line_blocked |= must_fit && !each.standing.is_within_quota && needed <= quota;
    held += devices_held(job.record()).gpus;
    if (job.is_waiting() && each.standing.is_within_quota) promised += needed;
  }
}

struct Place {
  Standing standing;
  bool is_new = true;
  int64_t overdue_since_ms = INT64_MAX;
  double use = 0;
  int64_t sequence = 0;

  bool operator<(const Place& other) const {
    return std::tie(other.standing, is_new, overdue_since_ms, use, sequence) <
           std::tie(standing, other.is_new, other.overdue_since_ms, other.use, other.sequence);
  }
};
using Line = std::vector<std::pair<Place, RankedJob>>;

void add_waiting(const std::vector<RankedJob>& jobs, double use, Time now, Effects& effects, Line& line) {
  for (const RankedJob& each : jobs) use += kSecondsChargedAhead * devices_held(each.job->record()).weight();
  std::set<std::pair<int64_t, bool>> kinds_seen;  // priority, and whether on GPUs
  for (const RankedJob& each : jobs) {
    const v1::JobRecord& record = each.job->record();
    if (!each.job->is_waiting()) continue;
    const Devices needed = devices_needed(record);
    if (record.has_plan() && kinds_seen.emplace(each.standing.priority, needed.gpus > 0).second)
      each.job->note_first_in_line(now, effects);
    Place place{.standing = each.standing, .is_new = !record.has_attempt(), .sequence = record.sequence()};
    if (place.is_new) {
      place.use = use;
      const int64_t since_ms = record.first_in_line_ms();
      if (since_ms != 0 && unix_ms(now) - since_ms >= kLongestWaitForTurn.count())
        place.overdue_since_ms = since_ms;
    }
    line.emplace_back(place, each);
    use += kSecondsChargedAhead * needed.weight();
  }
}

}  // namespace

Ranking rank_jobs(const std::vector<Job*>& jobs, const Quotas& quotas, const UseByOwner& uses, Time now,
                  Effects& effects) {
  std::map<std::string, std::vector<RankedJob>> by_owner;
  for (Job* job : jobs)
    by_owner[job->record().owner()].push_back({job, {.priority = job->spec().priority()}});

  Ranking ranking;
  Line line;
  for (auto& [owner, own] : by_owner) {
    std::ranges::stable_sort(own, std::greater(), &RankedJob::standing);
    std::ranges::stable_partition(own, [](const RankedJob& each) { return is_unstoppable(*each.job); });
    if (const auto quota = quotas.find(owner); quota != quotas.end()) apply_quota(own, quota->second);
    std::ranges::copy_if(own, std::back_inserter(ranking.running), &Job::holds_slots, &RankedJob::job);
    add_waiting(own, uses.contains(owner) ? recent_use(uses.at(owner), unix_ms(now)) : 0, now, effects, line);
  }
  std::sort(line.begin(), line.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  for (const auto& [place, job] : line) ranking.waiting.push_back(job);
  return ranking;
}

}  // namespace tlcoord
