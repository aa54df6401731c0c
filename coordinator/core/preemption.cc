#include "coordinator/core/preemption.h"

#include <algorithm>

#include "common/spec/job_check.h"
#include "proto/job.proto.h"

namespace tlcoord {
namespace {

// A job, and the ranks that it would keep.
using Release = std::pair<const Job*, int>;
using Options = std::vector<Release>;

double weight_of(const Job& job) { return devices_held(job.record()).weight(); }

bool shares_a_node(const Job& job, const std::vector<v1::Allocation>& allocations) {
  return std::ranges::any_of(allocations,
                             [&](const v1::Allocation& each) { return job.has_ranks_on(each.node()); });
}

class Search {
 public:
  Search(const TryPlacement& try_placement, int most_trials)
      : try_placement_(try_placement), trials_left_(most_trials) {}

  std::vector<v1::Allocation> place(const Options& granted, const Options& chosen) {
    --trials_left_;
    Releases releases(chosen.begin(), chosen.end());
    releases.insert(granted.begin(), granted.end());
    return try_placement_(releases);
  }
  bool fits(const Options& granted, const Options& chosen) { return !place(granted, chosen).empty(); }

  // The fewest of `options` that make room together with `granted`. All of them do. The preferred come first.
  Options fewest(const Options& granted, const Options& options) {
    Options best = choose_greedily(granted, options);
    for (size_t count = 1; count <= best.size(); ++count) {
      if (Options chosen; complete(granted, options, 0, count, chosen)) return chosen;
    }
    return best;
  }

 private:
  Options choose_greedily(const Options& granted, Options options) {
    std::ranges::stable_sort(options, std::greater(),
                             [](const Release& each) { return weight_of(*each.first); });
    const auto is_too_few = [&](const Release& end) {
      return !fits(granted, {std::as_const(options).data(), &end});
    };
    options.erase(std::ranges::partition_point(options, is_too_few), options.end());

    const std::vector<v1::Allocation> allocations = place(granted, options);
    Options there = options;
    std::erase_if(there, [&](const Release& each) { return !shares_a_node(*each.first, allocations); });
    if (fits(granted, there)) options = there;
    for (int64_t index = std::ssize(options) - 1; index >= 0 && trials_left_ > 0; --index) {
      Options others = options;
      others.erase(others.begin() + index);
      if (fits(granted, others)) options = others;
    }
    return options;
  }

  // Tries every way to bring `chosen` to `count` with the options from `first` on.
  bool complete(const Options& granted, const Options& options, size_t first, size_t count, Options& chosen) {
    if (chosen.size() == count) return fits(granted, chosen);
    for (size_t next = first; next + count - chosen.size() <= options.size() && trials_left_ > 0; ++next) {
      chosen.push_back(options[next]);
      if (complete(granted, options, next + 1, count, chosen)) return true;
      chosen.pop_back();
    }
    return false;
  }

  const TryPlacement& try_placement_;
  int trials_left_;
};

}  // namespace

int largest_size_within(const v1::Job& job, int gpus) {
  for (const int size : possible_sizes(job)) {
    if (size <= gpus) return size;
  }
  return 0;
}

Releases choose_victims(const RankedJob& waiting, const std::vector<RankedJob>& running,
                        const TryPlacement& try_placement, int most_trials) {
  std::vector<RankedJob> candidates;
  for (const RankedJob& each : running) {
    const bool has_surplus = waiting.standing.is_within_quota &&
                             each.job->record().owner() != waiting.job->record().owner() &&
                             devices_held(each.job->record()).gpus > each.gpus_left;
    if ((each.standing < waiting.standing || has_surplus) && !each.job->is_stopping() &&
        is_restartable(each.job->spec()))
      candidates.push_back(each);
  }
  std::ranges::sort(candidates, {}, [](const RankedJob& each) {
    return std::tuple(each.standing, weight_of(*each.job), -each.job->record().sequence());
  });

  Options shrinks;
  Options stops;
  for (const RankedJob& each : candidates) {
    const bool is_outranked = each.standing < waiting.standing;
    const v1::Job& spec = each.job->spec();
    const int least = is_outranked ? possible_sizes(spec).back() : largest_size_within(spec, each.gpus_left);
    if (least < each.job->record().attempt().ranks_size()) shrinks.emplace_back(each.job, least);
    if (is_outranked) stops.emplace_back(each.job, 0);
  }

  Search search(try_placement, most_trials);
  if (candidates.empty() || !search.fits(shrinks, stops)) return {};
  stops = search.fits(shrinks, {}) ? Options() : search.fewest(shrinks, stops);
  Releases victims(stops.begin(), stops.end());
  std::erase_if(shrinks, [&](const Release& each) { return victims.contains(each.first); });
  for (const Release& each : search.fewest(stops, shrinks)) victims.insert(each);
  return victims;
}

}  // namespace tlcoord
