#include "common/plan/schedule.h"

#include <algorithm>

namespace tlcoord {

PassOrder training_order(v1::Schedule schedule, int stages, int micro_batches) {
  PassOrder order(stages);
  for (int stage = 0; stage < stages; ++stage) {
    // The two schedules differ only in how many micro-batches a stage takes on before it finishes one.
    const int in_flight = schedule == v1::SCHEDULE_GPIPE ? micro_batches : stages - stage;
    int started = 0;
    for (int finished = 0; finished < micro_batches; ++finished) {
      while (started < std::min(micro_batches, finished + in_flight))
        order[stage].push_back({false, started++});
      order[stage].push_back({true, finished});
    }
  }
  return order;
}

PassOrder forward_order(int stages, int micro_batches) {
  std::vector<Pass> passes(micro_batches);
  for (int i = 0; i < micro_batches; ++i) passes[i].micro_batch = i;
  PassOrder order(stages, passes);
  return order;
}

const char* schedule_name(v1::Schedule schedule) { return schedule == v1::SCHEDULE_GPIPE ? "gpipe" : "1f1b"; }

}  // namespace tlcoord
