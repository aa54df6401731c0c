// All values are small whole numbers, which bf16 holds and sums exactly, however many ranks there are.

#include "worker/engine/collectives/checks.h"

#include <cmath>
#include <thread>

#include "worker/engine/comm/host_reduction.h"

namespace tlcoord {
namespace {

constexpr std::array kReductionNames = {"sum", "mean", "max", "min", "product"};
constexpr int kContributors = 3;  // to one element; the members take turns, and the rest give a neutral value

bool reduces(Collective collective) {
  return collective == Collective::kAllReduce || collective == Collective::kReduceScatter;
}

float mark(int member, int64_t index) { return static_cast<float>(1 + (7 * member + index) % 251); }

float term(int turn, int64_t index) { return static_cast<float>(2 + (turn + index) % 5); }

float neutral(Reduction reduction) {
  if (reduction == Reduction::kMin) return 100;
  return reduction == Reduction::kProduct ? 1 : 0;
}

float reduced(Reduction reduction, int members, int64_t index) {
  float result = neutral(reduction);
  for (int turn = 0; turn < std::min(members, kContributors); ++turn) {
    const float next = term(turn, index);
    if (reduction == Reduction::kSum || reduction == Reduction::kMean) result += next;
    if (reduction == Reduction::kMax) result = std::max(result, next);
    if (reduction == Reduction::kMin) result = std::min(result, next);
    if (reduction == Reduction::kProduct) result *= next;
  }
  return reduction == Reduction::kMean ? result / members : result;
}

}  // namespace

const char* name_of(Collective collective) {
  constexpr std::array kNames = {"all-reduce", "reduce-scatter", "all-gather", "broadcast",
                                 "scatter",    "gather",         "all-to-all", "send/receive"};
  return kNames.at(static_cast<size_t>(collective));
}

void CollectiveBench::enqueue(Collective collective, Reduction reduction) {
  Stream& stream = device_.compute_stream();
  const int next = (group_.rank() + 1) % group_.size();
  const int previous = (group_.rank() + group_.size() - 1) % group_.size();
  switch (collective) {
    case Collective::kAllReduce: return group_.all_reduce(buffer_, reduction, stream);
    case Collective::kReduceScatter: return group_.reduce_scatter(buffer_, reduction, stream);
    case Collective::kAllGather: return group_.all_gather(buffer_, stream);
    case Collective::kBroadcast: return group_.broadcast(buffer_, root(), stream);
    case Collective::kScatter: return group_.scatter(buffer_, root(), stream);
    case Collective::kGather: return group_.gather(buffer_, root(), stream);
    case Collective::kAllToAll:
      device_.copy(group_.shard(buffer_, group_.rank()), group_.shard(inbox_, group_.rank()));
      return group_.all_to_all(buffer_, inbox_, stream);
    case Collective::kSendReceive:
      return group_.exchange({{true, next, buffer_}, {false, previous, inbox_}}, stream);
  }
}

float CollectiveBench::input(Collective collective, Reduction reduction, int64_t index) const {
  if (!reduces(collective)) return mark(group_.rank(), index);
  const auto turn = static_cast<int>((group_.rank() + index) % group_.size());
  return turn < kContributors ? term(turn, index) : neutral(reduction);
}

float CollectiveBench::expected(Collective collective, Reduction reduction, int64_t index) const {
  if (reduces(collective)) return reduced(reduction, group_.size(), index);
  if (collective == Collective::kBroadcast || collective == Collective::kScatter) return mark(root(), index);
  if (collective == Collective::kSendReceive)
    return mark((group_.rank() + group_.size() - 1) % group_.size(), index);
  const int64_t shard_size = buffer_.elements() / group_.size();
  const int64_t at_sender =
      collective == Collective::kAllToAll ? group_.rank() * shard_size + index % shard_size : index;
  return mark(static_cast<int>(index / shard_size), at_sender);
}

Range CollectiveBench::results(Collective collective) const {
  const bool only_own = collective == Collective::kReduceScatter || collective == Collective::kScatter ||
                        (collective == Collective::kGather && group_.rank() != root());
  return only_own ? even_share(buffer_.elements(), group_.size(), group_.rank())
                  : Range{0, buffer_.elements()};
}

std::string CollectiveBench::check(Collective collective) {
  std::string first_problem;
  for (size_t i = 0; i < (reduces(collective) ? kReductionNames.size() : 1); ++i) {
    const std::string problem = check(collective, static_cast<Reduction>(i));
    if (first_problem.empty()) first_problem = problem;
  }
  return first_problem;
}

std::string CollectiveBench::check(Collective collective, Reduction reduction) {
  // A mean may be scaled before it is summed.
  const float tolerance =
      reduction != Reduction::kMean ? 0 : (buffer_.dtype == DType::kBFloat16 ? 0x1p-6F : 0x1p-21F);
  const bool uses_inbox =
      collective == Collective::kAllToAll || (collective == Collective::kSendReceive && group_.size() > 1);
  return with_floating_type(buffer_.dtype, [&]<typename T>(T) -> std::string {
    std::vector<T> values(buffer_.elements());
    if (uses_inbox) device_.upload(values.data(), inbox_);
    for (int64_t i = 0; i < buffer_.elements(); ++i) values[i] = T(input(collective, reduction, i));
    device_.upload(values.data(), buffer_);
    enqueue(collective, reduction);
    device_.download(uses_inbox ? inbox_ : buffer_, values.data());
    const Range range = results(collective);
    for (int64_t i = range.begin; i < range.end; ++i) {
      const float wanted = expected(collective, reduction, i);
      if (std::abs(values[i] - wanted) <= tolerance * wanted) continue;
      return fmt::format(
          "{}{} of {} elements gave {} for element {}, not {}", name_of(collective),
          reduces(collective) ? fmt::format(" ({})", kReductionNames.at(static_cast<size_t>(reduction))) : "",
          buffer_.elements(), +values[i], i, wanted);
    }
    return "";
  });
}

// The root pauses only after an all-reduce that every member joined after starting its clock. So a correct
// barrier always takes at least that long, however the ranks are scheduled.
std::string CollectiveBench::check_barrier() {
  constexpr Milliseconds kDelay{50};
  const Time start = Clock::now();
  group_.all_reduce(buffer_.flat({0, 1}), Reduction::kMax, device_.compute_stream());
  device_.compute_stream().synchronize();
  if (group_.rank() == root()) std::this_thread::sleep_for(kDelay + Milliseconds(1));
  group_.barrier(device_.compute_stream());
  device_.compute_stream().synchronize();
  return Clock::now() - start >= kDelay ? "" : "the barrier ended before every rank had reached it";
}

}  // namespace tlcoord
