#pragma once

#include <optional>

#include "common/plan/schedule.h"

namespace tlcoord {

struct StagePass {
  int stage = 0;
  Pass pass;
};

// When each pass of an order starts, and when its result goes to the next stage.
class Timetable {
 public:
  explicit Timetable(const PassOrder& order);

  // Unique within a stage.
  int key_of(Pass pass) const { return (pass.micro_batch * chunks_ + pass.chunk) * kKinds + pass.kind; }
  int start_of(StagePass at) const { return starts_[at.stage][key_of(at.pass)]; }

  std::optional<StagePass> source_of(StagePass at) const { return neighbour(at, -1); }
  std::optional<StagePass> target_of(StagePass at) const { return neighbour(at, 1); }

  // When a result goes over: as late as can be, but if possible while neither end is inside a pass.
  int meeting(StagePass from, StagePass to) const;

 private:
  static constexpr int kKinds = Pass::kWeightGradient + 1;
  static constexpr int kUnset = -1;

  std::optional<StagePass> neighbour(StagePass at, int step) const;
  std::optional<int> earliest_start(StagePass at) const;
  void start(StagePass at, int time);
  bool start_early(const PassOrder& order, std::vector<size_t>& done);
  bool start_together(const PassOrder& order, std::vector<size_t>& done);
  bool is_inside_pass(int stage, int time) const;

  int stages_;
  int chunks_ = 1;
  std::vector<std::vector<int>> starts_;
  std::vector<std::vector<bool>> busy_;  // by stage and time, up to the end of its last pass so far
};

}  // namespace tlcoord
