#include "coordinator/core/stalls.h"

#include <fmt/core.h>

#include <set>

#include "common/base/text.h"
#include "common/base/units.h"
#include "common/spec/job_check.h"
#include "common/spec/names.h"
#include "coordinator/core/root_cause.h"
#include "coordinator/core/stack_groups.h"
#include "proto/attempt.proto.h"
#include "proto/job/fault_tolerance.proto.h"
#include "proto/rank.proto.h"

namespace tlcoord {
namespace {

constexpr int64_t kNever = INT64_MAX;
constexpr int64_t kTimesTheLongest = 5;
constexpr int64_t kLeastForKnownStepsMs = 10'000;
// The shortest deadline for phases that depend on storage, for steps whose length is not known yet,
// and for user programs, which may pause without saying so.
constexpr int64_t kLeastOtherwiseMs = 600'000;
constexpr int64_t kForUntimedPhasesMs = 3'600'000;

using Ranks = std::vector<const v1::RankReport*>;

std::optional<int64_t> entry_of(const google::protobuf::Map<int32_t, int64_t>& times, v1::Phase phase) {
  return times.contains(phase) ? std::optional(times.at(phase)) : std::nullopt;
}

std::optional<int64_t> stated_deadline_ms(const v1::JobRecord& record, v1::Phase phase) {
  const auto stated = entry_of(record.job().fault_tolerance().progress_timeout_ms(), phase);
  return stated == 0 ? kNever : stated;
}

std::optional<int64_t> longest_in_attempt(const v1::AttemptRecord& attempt, v1::Phase phase) {
  std::optional<int64_t> longest;
  for (const v1::RankReport& rank : attempt.ranks())
    longest = std::max(longest, entry_of(rank.activity().longest_ms(), phase));
  return longest;
}

// A step of long examples may take this many times as long as any before it.
double step_growth(const v1::AttemptRecord& attempt) {
  constexpr double kMost = 1e6;
  double growth = 1;
  for (const v1::RankReport& rank : attempt.ranks()) growth = std::max(growth, rank.progress().step_growth());
  return std::min(growth, kMost);
}

int64_t deadline_ms(const v1::JobRecord& record, v1::Phase phase) {
  if (const auto stated = stated_deadline_ms(record, phase)) return *stated;
  const std::optional<int64_t> lately = longest_in_attempt(record.attempt(), phase);
  const std::optional<int64_t> longest = std::max(lately, entry_of(record.longest_ms(), phase));
  // The first start may tokenise a corpus of any size, and a program need never report.
  if (!longest)
    return task_of(record.job()).has_model && phase != v1::PHASE_START ? kForUntimedPhasesMs : kNever;
  const bool is_known_step = task_of(record.job()).trains && phase == v1::PHASE_STEP && lately;
  if (!is_known_step) return std::max(kTimesTheLongest * *longest, kLeastOtherwiseMs);
  const double scaled = step_growth(record.attempt()) * static_cast<double>(kTimesTheLongest * *longest);
  return std::max(static_cast<int64_t>(scaled), kLeastForKnownStepsMs);
}

// The ranks that tell of the job's progress. In a user's program that is often only rank 0.
Ranks witnesses(const v1::JobRecord& record) {
  Ranks ranks;
  const auto& all = record.attempt().ranks();
  const bool some_report = task_of(record.job()).runs_user_program &&
                           std::any_of(all.begin(), all.end(), [](const v1::RankReport& rank) {
                             return rank.activity().has_reported();
                           });
  for (const v1::RankReport& rank : all) {
    if (!rank.has_exit() && (!some_report || rank.activity().has_reported())) ranks.push_back(&rank);
  }
  return ranks;
}

v1::Phase phase_of(const v1::RankReport& rank) {
  return rank.activity().has_reported() ? rank.progress().phase() : v1::PHASE_START;
}

bool is_waiting(const v1::RankReport* rank) { return !rank->activity().position().waiting_in().empty(); }

std::string time_text(int64_t ms) { return format_duration(to_seconds(Milliseconds(ms))); }

std::string list_of(const Ranks& ranks) {
  std::vector<int> numbers;
  for (const v1::RankReport* rank : ranks) numbers.push_back(rank->rank());
  return describe_ranks(numbers);
}

std::string whereabouts(const v1::RankReport& rank) {
  const int64_t step = rank.progress().step();
  const int64_t collectives = rank.activity().position().collectives();
  const std::string tail = collectives > 0 ? fmt::format(", at collective {}", collectives) : "";
  switch (phase_of(rank)) {
    case v1::PHASE_START: return "before its first step" + tail;
    case v1::PHASE_VALIDATION: return "while validating" + tail;
    case v1::PHASE_SAVE: return "while saving" + tail;
    default: return fmt::format("after step {}{}", step, tail);
  }
}

// "; ranks 0 and 2 wait for it in the dp group's all-reduce", for each such place.
std::string describe_waiters(const v1::AttemptRecord& attempt, const v1::RankReport* culprit) {
  std::map<std::string, Ranks> by_place;
  for (const v1::RankReport& rank : attempt.ranks()) {
    if (&rank != culprit && is_waiting(&rank))
      by_place[rank.activity().position().waiting_in()].push_back(&rank);
  }
  std::string text;
  for (const auto& [place, ranks] : by_place)
    text += fmt::format("; {} {} waiting{} in {}", list_of(ranks), ranks.size() == 1 ? "is" : "are",
                        culprit != nullptr ? " for it" : "", place);
  return text;
}

v1::Failure report_of(const v1::AttemptRecord& attempt, const v1::RankReport* culprit,
                      const std::string& what) {
  v1::Failure failure;
  failure.set_attempt(attempt.number());
  failure.set_cause(v1::CAUSE_STALLED);
  failure.set_rank(culprit != nullptr ? culprit->rank() : kUnknownRank);
  if (culprit != nullptr) failure.set_node(allocation_of(attempt, culprit->rank()).node());
  failure.set_detail(what + describe_waiters(attempt, culprit));
  return failure;
}

// The ranks that the others may be waiting for. Until a user program's stacks are taken, the only evidence is
// which ranks' own progress lines are at the lowest step.
Ranks suspects(const v1::JobRecord& record, Ranks ranks) {
  if (!task_of(record.job()).runs_user_program) {
    std::erase_if(ranks, is_waiting);
  } else if (std::ssize(ranks) == record.attempt().ranks_size() &&
             std::ranges::none_of(
                 ranks, [](const v1::RankReport* rank) { return rank->progress().is_inferred(); })) {
    int64_t least = INT64_MAX;
    for (const v1::RankReport* rank : ranks) least = std::min(least, rank->progress().step());
    std::erase_if(ranks, [&](const v1::RankReport* rank) { return rank->progress().step() > least; });
  } else {
    ranks.clear();
  }
  return ranks;
}

}  // namespace

bool is_suspension(const v1::AttemptRecord& attempt, const v1::Failure& stall) {
  return stall.rank() != kUnknownRank && attempt.ranks(stall.rank()).activity().suspended_ms() > 0;
}

std::optional<v1::Failure> find_suspended_rank(const v1::JobRecord& record, Milliseconds patience) {
  const v1::AttemptRecord& attempt = record.attempt();
  for (const v1::RankReport& rank : attempt.ranks()) {
    const int64_t ms = rank.activity().suspended_ms();
    if (rank.has_exit() || ms <= patience.count()) continue;
    const bool tells_steps = !task_of(record.job()).runs_user_program || rank.activity().has_reported();
    return report_of(attempt, &rank,
                     fmt::format("suspended for {} by a signal such as SIGSTOP{}", time_text(ms),
                                 tells_steps ? ", " + whereabouts(rank) : ""));
  }
  return std::nullopt;
}

std::optional<v1::Failure> find_stall(v1::JobRecord& record, Milliseconds heartbeat_timeout) {
  const int64_t patience_ms = stated_deadline_ms(record, v1::PHASE_STEP).value_or(heartbeat_timeout.count());
  if (auto failure = find_suspended_rank(record, Milliseconds(patience_ms))) return failure;

  const Ranks ranks = witnesses(record);
  int64_t idle_ms = kNever;
  std::set<v1::Phase> phases;
  for (const v1::RankReport* rank : ranks) {
    idle_ms = std::min(idle_ms, rank->activity().idle_ms());
    phases.insert(phase_of(*rank));
  }
  if (ranks.empty() || idle_ms == 0) return std::nullopt;
  // Ranks in a quick phase may be waiting for one in a slow phase.
  std::pair<int64_t, v1::Phase> latest;
  for (const v1::Phase phase : phases) latest = std::max(latest, {deadline_ms(record, phase), phase});
  const auto [deadline, phase] = latest;
  if (idle_ms <= deadline) return std::nullopt;
  // A suspension is seen a little after the progress stops, so the deadline can run out first.
  if (auto failure = find_suspended_rank(record, Milliseconds(0))) return failure;

  const bool is_stated = stated_deadline_ms(record, phase).has_value();
  if (!is_stated) (*record.mutable_longest_ms())[phase] = 2 * deadline / kTimesTheLongest;
  const Ranks behind = suspects(record, ranks);
  const v1::RankReport* culprit = behind.size() == 1 ? behind[0] : nullptr;
  std::string what = fmt::format("no progress for {} {} (progress_timeout.{} is {}{})", time_text(idle_ms),
                                 whereabouts(culprit != nullptr ? *culprit : *ranks[0]), name_of(phase),
                                 is_stated ? "" : "auto: ", time_text(deadline));
  if (culprit == nullptr) what += kCulpritIsUnknown;
  if (behind.size() > 1 && behind.size() < ranks.size()) what += ", but among " + list_of(behind);
  return report_of(record.attempt(), culprit, what);
}

void learn_phase_times(v1::JobRecord& record) {
  for (int number = 0; number < v1::Phase_ARRAYSIZE; ++number) {
    const auto phase = static_cast<v1::Phase>(number);
    if (const auto longest =
            std::max(longest_in_attempt(record.attempt(), phase), entry_of(record.longest_ms(), phase)))
      (*record.mutable_longest_ms())[phase] = *longest;
  }
}

}  // namespace tlcoord
