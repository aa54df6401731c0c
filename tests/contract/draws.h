#pragma once

#include <random>

#include "tests/contract/trainee.h"

namespace tlcoord::test {

using Words = std::vector<std::string>;

// Seeded choices of job options.
class Draw {
 public:
  explicit Draw(int seed) : generator_(seed) {}

  std::string operator()(const std::string& key, const Words& values) {
    return key + "=" + values[generator_() % values.size()];
  }

  Words exact_options() {
    Draw& draw = *this;
    return {draw("parallel",
                 {"{dp: 2}", "{dp: 3}", "{dp: 4}", "{pp: 2}", "{pp: 3}", "{dp: 2, tp: 2}", "{dp: 2, pp: 2}",
                  "{dp: 2, pp: 3}", "{dp: 3, pp: 2}", "{tp: 2, pp: 2}", "{dp: 2, tp: 2, pp: 2}"}),
            draw("parallel.schedule",
                 {"1f1b", "gpipe", "interleaved", "round_robin", "zero_bubble", "zero_bubble"}),
            draw("parallel.order", {"[dp, pp, tp]", "[tp, pp, dp]", "[pp, tp, dp]"}),
            draw("train.micro_batch_size", {"1", "2", "3"}),
            draw("communication.sync", {"all_reduce", "reduce_scatter", "all_gather"}),
            draw("communication.algorithm", {"adaptive", "ring", "tree", "hierarchical"}),
            draw("communication.bucket_size", {"2KiB", "9KiB", "25MiB"}),
            draw("communication.max_chunk_size", {"null", "null", "3KiB"}),
            draw("communication.overlap", {"true", "true", "false"}),
            draw("memory.strategy", {"basic", "standard", "basic", "standard", "aggressive", "extreme"}),
            draw("memory.offload", {"none", "cpu", "disk"})};
  }

  // The same, over all axes and ways to shard. The models have 4 heads, and most have 2 KV heads.
  Words sharded_options() {
    Draw& draw = *this;
    Words options = exact_options();
    if (generator_() % 3 > 0) {
      options[0] =
          draw("parallel",
               {"{cp: 2}", "{cp: 3}", "{cp: 5}", "{tp: 4}", "{dp: 2, cp: 2}", "{cp: 2, tp: 2}",
                "{cp: 3, pp: 2}", "{dp: 2, tp: 4}", "{tp: 4, pp: 2}", "{dp: 2, cp: 2, tp: 2}",
                "{dp: 2, cp: 2, pp: 2}", "{cp: 2, tp: 2, pp: 2}", "{dp: 4, zero_group: 2}",
                "{dp: 6, zero_group: 3}", "{dp: 4, pp: 2, zero_group: 2}", "{dp: 3, cp: 2, zero_group: 1}"});
    }
    if (generator_() % 4 == 0) options.emplace_back("parallel.order=[cp, tp, dp, pp]");
    options.push_back(draw("parallel.sequence_parallel", {"true", "true", "false"}));
    options.push_back(draw("parallel.zero", {"0", "1", "2", "3", "3"}));
    if (options.back() != "parallel.zero=0")
      options.push_back(draw("communication.sync", {"all_reduce", "reduce_scatter"}));
    return options;
  }

 private:
  std::mt19937 generator_;
};

// TL_TEST_SEEDS asks for a longer search.
inline int seeds() {
  if (const char* count = std::getenv("TL_TEST_SEEDS")) return std::stoi(count);
  return is_testing_gpu() ? 2 : 32;
}

}  // namespace tlcoord::test
