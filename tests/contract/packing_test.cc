// Packing changes no result: a step over packed sequences equals one over the same sequences, each padded and
// alone.

#include "tests/contract/uneven_samples.h"

namespace tlcoord::test {

TEST_CASE("packed sequences train as padded ones do, at any layout", "[step]") {
  using Keys = std::vector<std::string>;
  const std::string model =
      GENERATE("model.config={vocab_size: 257, n_positions: 32, n_embd: 16, n_layer: 4, n_head: 2}",
               "model.config={model_type: mistral, vocab_size: 257, max_position_embeddings: 32, "
               "hidden_size: 32, intermediate_size: 32, num_hidden_layers: 4, num_attention_heads: 4, "
               "num_key_value_heads: 2, sliding_window: 9}");
  const Json padded = train_three_steps({model, "train.global_batch_size=12", "train.micro_batch_size=1"},
                                        UnevenSamples(32, 1, true))[0];
  // With three sequences in a sample, there are more micro-batches than the plan holds at once.
  for (Keys layout :
       {Keys{}, Keys{"parallel={dp: 2, tp: 2, pp: 2}"}, Keys{"parallel={dp: 2, cp: 3, zero: 3}"},
        Keys{"parallel={pp: 2, schedule: gpipe}", "train.micro_batch_size=1"},
        Keys{"parallel={pp: 2, schedule: interleaved}", "train.micro_batch_size=1",
             "memory.strategy=aggressive"},
        Keys{"parallel={dp: 3, pp: 2, schedule: zero_bubble}"},
        Keys{"parallel={dp: 3, pp: 2, zero: 3}", "train.micro_batch_size=1"},
        Keys{"parallel={cp: 2, tp: 2, zero: 2, sequence_parallel: true}"}}) {
    if (is_testing_gpu() && layout.size() > 1) break;  // the emulation is slow
    CAPTURE(model, layout);
    layout.insert(layout.end(), {model, "train.global_batch_size=4", "data.document_mask=true"});
    const std::vector<Json> packed = train_three_steps(layout, UnevenSamples(32, 3, false));
    check_copies_agree(packed);
    check_same_steps(packed[0], padded, 1e-5);
    CHECK(packed[0]["steps"][2]["tokens"].get<double>() == padded["steps"][2]["tokens"].get<double>());
  }
}

TEST_CASE("steps of packed sequences compile nothing after the start", "[.][emulated step]") {
  const v1::Job job =
      job_for({"precision=bf16", "train.micro_batch_size=2", "data.document_mask=true",
               "model.config={vocab_size: 256, n_positions: 300, n_embd: 8, n_layer: 1, n_head: 1}"});
  const v1::Plan plan = plan_job(job);
  const Json outcome = on_ranks(1, [&](const TestRank& self) -> Json {
    Trainee rank(job, plan, self);
    const int at_start = emulator_count("emulated_graphs_compiled");
    for (int step = 1; step <= 16; ++step) rank.train(UnevenSamples(300, 1, false), step);
    return {at_start, emulator_count("emulated_graphs_compiled")};
  })[0];
  CHECK(outcome[0].get<int>() > 0);
  CHECK(outcome[1].get<int>() == outcome[0].get<int>());
}

}  // namespace tlcoord::test
