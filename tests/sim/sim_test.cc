// TL_SIM_FIRST and TL_SIM_COUNT choose the seeds.

#include "common/base/text.h"
#include "tests/sim/world.h"
#include "tests/support/catch.h"
#include "tests/support/scratch.h"

namespace tlcoord::sim {

TEST_CASE("the cores keep their rules under simulated faults") {
  const int64_t first = test::setting("TL_SIM_FIRST", 0);
  const int64_t count = test::setting("TL_SIM_COUNT", 1000);
  std::map<std::string, int> outcomes;
  for (int64_t seed = first; seed < first + count; ++seed) {
    World world(seed);
    try {
      world.run();
    } catch (const std::exception& error) {
      FAIL(join(world.history(), "\n")
           << "\n"
           << error.what() << "\nreplay with TL_SIM_FIRST=" << seed << " TL_SIM_COUNT=1");
    }
    for (const auto& [outcome, times] : world.referee().outcomes()) outcomes[outcome] += times;
  }
  for (const auto& [outcome, times] : outcomes) fmt::print("{}: {}\n", outcome, times);
  if (count < 1000) return test::skip("these seeds kept the rules, but are too few to reach every outcome");
  for (const char* outcome : {"succeeded",
                              "failed",
                              "cancelled",
                              "signal",
                              "node_lost",
                              "stalled",
                              "resumed from a snapshot",
                              "ran on when stale",
                              "ran a program",
                              "waited for storage",
                              "saved with no rank",
                              "named its loss",
                              "started warm",
                              "named a hang",
                              "was denied",
                              "was preempted",
                              "resumed where it was preempted",
                              "set a GPU aside",
                              "resumed from survivors",
                              "gave up a node early"}) {
    INFO(outcome);
    CHECK(outcomes[outcome] > 0);
  }
}

TEST_CASE("a seed replays its run") {
  for (int seed = 0; seed < 20; ++seed) {
    World once(seed);
    World again(seed);
    once.run();
    again.run();
    REQUIRE(once.history() == again.history());
  }
}

}  // namespace tlcoord::sim
