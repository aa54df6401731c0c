#include "common/plan/timetable.h"

#include "common/base/error.h"

namespace tlcoord {

Timetable::Timetable(const PassOrder& order) : stages_(static_cast<int>(order.size())), busy_(stages_) {
  int micro_batches = 0;
  for (const Pass pass : order[0]) {
    chunks_ = std::max(chunks_, pass.chunk + 1);
    micro_batches = std::max(micro_batches, pass.micro_batch + 1);
  }
  starts_.assign(stages_, std::vector(kKinds * chunks_ * micro_batches, kUnset));
  std::vector<size_t> done(stages_);
  for (bool advanced = true; advanced;)
    advanced = chunks_ > 1 ? start_together(order, done) : start_early(order, done);
  for (int stage = 0; stage < stages_; ++stage) TL_ASSERT(done[stage] == order[stage].size());
}

int Timetable::meeting(StagePass from, StagePass to) const {
  for (int time = start_of(to); time >= start_of(from) + from.pass.duration(); --time) {
    if (!is_inside_pass(from.stage, time) && !is_inside_pass(to.stage, time)) return time;
  }
  return start_of(to);
}

std::optional<StagePass> Timetable::neighbour(StagePass at, int step) const {
  if (at.pass.kind == Pass::kWeightGradient) return std::nullopt;
  const int place = at.pass.chunk * stages_ + at.stage + (at.pass.kind == Pass::kForward ? step : -step);
  if (place < 0 || place >= chunks_ * stages_) return std::nullopt;
  return StagePass{place % stages_, {at.pass.kind, at.pass.micro_batch, place / stages_}};
}

// Nothing while the pass that it waits for has no start.
std::optional<int> Timetable::earliest_start(StagePass at) const {
  const auto free = static_cast<int>(busy_[at.stage].size());
  const auto source = source_of(at);
  if (!source) return free;
  if (start_of(*source) == kUnset) return std::nullopt;
  return std::max(free, start_of(*source) + source->pass.duration());
}

void Timetable::start(StagePass at, int time) {
  starts_[at.stage][key_of(at.pass)] = time;
  busy_[at.stage].resize(time + 1, false);
  busy_[at.stage].resize(time + at.pass.duration(), true);
}

bool Timetable::start_early(const PassOrder& order, std::vector<size_t>& done) {
  bool advanced = false;
  for (int stage = 0; stage < stages_; ++stage) {
    for (; done[stage] < order[stage].size(); ++done[stage], advanced = true) {
      const StagePass next{stage, order[stage][done[stage]]};
      const std::optional<int> time = earliest_start(next);
      if (!time) break;
      start(next, *time);
    }
  }
  return advanced;
}

// In a ring of stages, one that hurries ahead is inside a pass when its neighbour needs to meet it. So all
// keep in step with the last stage, which sets the pace.
bool Timetable::start_together(const PassOrder& order, std::vector<size_t>& done) {
  std::vector<StagePass> ready;
  int now = 0;
  for (int stage = 0; stage < stages_; ++stage) {
    now = std::max(now, static_cast<int>(busy_[stage].size()));
    if (done[stage] < order[stage].size() && earliest_start({stage, order[stage][done[stage]]}))
      ready.push_back({stage, order[stage][done[stage]]});
  }
  for (const StagePass next : ready) {
    if (ready.back().stage == stages_ - 1 && next.pass.duration() > ready.back().pass.duration()) continue;
    start(next, now);
    ++done[next.stage];
  }
  return !ready.empty();
}

bool Timetable::is_inside_pass(int stage, int time) const {
  return time < std::ssize(busy_[stage]) && busy_[stage][time];
}

}  // namespace tlcoord
