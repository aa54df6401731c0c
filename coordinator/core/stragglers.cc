#include "coordinator/core/stragglers.h"

#include <algorithm>

#include "common/plan/parameter_layout.h"
#include "common/spec/job_sizes.h"
#include "coordinator/core/root_cause.h"
#include "proto/job.proto.h"
#include "proto/plan.proto.h"
#include "proto/rank.proto.h"

namespace tlcoord {
namespace {

constexpr double kSlowAmongEquals = 1.5;
constexpr double kSlowAmongStages = 2.5;  // their work is only estimated
constexpr double kLeastExcessSeconds = 0.05;
constexpr double kLeastExcessOfStep = 0.25;  // for a program, whose compute time is only sampled

double work_of(const v1::JobRecord& record, const std::vector<double>& work_by_stage,
               const v1::RankReport& rank) {
  if (work_by_stage.empty()) return 1;  // a user's program
  const v1::Plan& plan = record.plan();
  const Coordinate at = Mesh::of(plan).coordinate_of(rank.rank());
  const int64_t evenly = even_share(global_batch_size(record.job()), plan.dp(), at[Axis::kDp]).size();
  return work_by_stage[at[Axis::kPp]] * (rank.progress().samples() > 0 ? rank.progress().samples() : evenly);
}

}  // namespace

double load_imbalance(const v1::AttemptRecord& attempt) {
  double most = 0;
  double sum = 0;
  for (const v1::RankReport& rank : attempt.ranks()) {
    most = std::max(most, rank.progress().counters().compute_seconds());
    sum += rank.progress().counters().compute_seconds();
  }
  return sum > 0 ? std::max(0.0, most * attempt.ranks_size() / sum - 1) : 0;
}

std::vector<v1::Straggler> find_stragglers(const v1::JobRecord& record) {
  const v1::AttemptRecord& attempt = record.attempt();
  const Mesh mesh = Mesh::of(record.plan());
  const bool has_equals = mesh.size() > mesh.size(Axis::kPp);
  const auto is_timed = [](const v1::RankReport& rank) { return rank.progress().step_compute_seconds() > 0; };
  if (attempt.ranks().empty() || !std::ranges::all_of(attempt.ranks(), is_timed)) return {};
  const std::vector<double> work_by_stage =
      record.plan().has_architecture() ? stage_work(record.plan()) : std::vector<double>();
  std::map<int, std::vector<double>> paces;  // seconds for a unit of work, by stage if it has several ranks
  for (const v1::RankReport& rank : attempt.ranks()) {
    const Coordinate at = mesh.coordinate_of(rank.rank());
    paces[has_equals ? at[Axis::kPp] : 0].push_back(rank.progress().step_compute_seconds() /
                                                    work_of(record, work_by_stage, rank));
  }
  for (auto& [stage, each] : paces) std::sort(each.begin(), each.end());

  std::vector<v1::Straggler> stragglers;
  for (const v1::RankReport& rank : attempt.ranks()) {
    const Coordinate at = mesh.coordinate_of(rank.rank());
    const std::vector<double>& peers = paces[has_equals ? at[Axis::kPp] : 0];
    const double expected = peers[(peers.size() - 1) / 2] * work_of(record, work_by_stage, rank);
    const double seconds = rank.progress().step_compute_seconds();
    const double least_excess =
        std::max(kLeastExcessSeconds, kLeastExcessOfStep * rank.progress().step_seconds());
    if (seconds <
        std::max(expected * (has_equals ? kSlowAmongEquals : kSlowAmongStages), expected + least_excess))
      continue;
    v1::Straggler& straggler = stragglers.emplace_back();
    straggler.set_rank(rank.rank());
    straggler.set_node(allocation_of(attempt, rank.rank()).node());
    straggler.set_compute_seconds(seconds);
    straggler.set_expected_seconds(expected);
  }
  return stragglers;
}

}  // namespace tlcoord
