#include "common/base/text.h"
#include "tests/contract/draws.h"

namespace tlcoord::test {
namespace {

const Words kModels = {
    "model.config={vocab_size: 257, n_positions: 32, n_embd: 16, n_layer: 7, n_head: 4}",
    "model.config={model_type: qwen3, vocab_size: 257, max_position_embeddings: 32, "
    "hidden_size: 16, intermediate_size: 24, "
    "num_hidden_layers: 7, num_attention_heads: 4, num_key_value_heads: 2, head_dim: 6}",
    "model.config={model_type: gemma3_text, vocab_size: 257, max_position_embeddings: 32, hidden_size: 16, "
    "intermediate_size: 24, num_hidden_layers: 7, num_attention_heads: 4, num_key_value_heads: 2, head_dim: "
    "8, sliding_window: 5, sliding_window_pattern: 3, final_logit_softcapping: 2}"};

// For each of those models: adapters on all linear layers, on some of those that share a matmul, and on none
// of attention's.
const Words kAdapters = {"lora={rank: 4}",
                         "lora={rank: 3, targets: [q_proj, v_proj, gate_proj], rslora: true}",
                         "lora={rank: 8, targets: [down_proj]}"};

std::vector<Json> train(const std::string& model, Words settings) {
  const int batch_size = is_testing_gpu() ? 6 : 11;  // the emulation is slow
  settings.insert(settings.begin(),
                  {model, fmt::format("train.global_batch_size={}", batch_size), "train.optimizer.lr=1e-3"});
  return train_three_steps(settings);
}

}  // namespace

TEST_CASE("any layout with any exact options takes the steps of one rank", "[step]") {
  for (size_t model = 0; model < kModels.size(); ++model) {
    const Json alone = train(kModels[model], {})[0];
    for (int seed = 0; seed < seeds(); ++seed) {
      const Words options = Draw(3 * seed + static_cast<int>(model)).sharded_options();
      INFO(kModels[model] << " " << join(options, " "));
      const std::vector<Json> ranks = train(kModels[model], options);
      check_copies_agree(ranks);
      check_same_steps(ranks[0], alone, 1e-5);
    }
  }
}

TEST_CASE("with LoRA too, any layout with any exact options takes the steps of one rank", "[step]") {
  for (size_t model = 0; model < kModels.size(); ++model) {
    if (is_testing_gpu() && model != 1) continue;  // the emulation is slow
    const Json alone = train(kModels[model], {kAdapters[model]})[0];
    for (int seed = 0; seed < seeds() / 2; ++seed) {
      Words options = Draw(1000 + 3 * seed + static_cast<int>(model)).sharded_options();
      options.push_back(kAdapters[model]);
      INFO(kModels[model] << " " << join(options, " "));
      const std::vector<Json> ranks = train(kModels[model], options);
      check_copies_agree(ranks);
      check_same_steps(ranks[0], alone, 1e-5);
    }
  }
}

TEST_CASE("all axes at once take the steps of one rank", "[step]") {
  const Json alone = train(kModels[1], {})[0];
  for (const Words& options :
       {Words{"parallel={cp: 2, tp: 4, zero: 3, sequence_parallel: true}",
              "memory={strategy: extreme, offload: cpu}"},
        Words{"parallel={dp: 2, cp: 2, pp: 2, zero: 2, zero_group: 1, schedule: zero_bubble}"}}) {
    INFO(join(options, " "));
    const std::vector<Json> ranks = train(kModels[1], options);
    check_copies_agree(ranks);
    check_same_steps(ranks[0], alone, 1e-5);
  }
}

// With one micro-batch for each of two replicas, every stage adds the same terms in the same order.
TEST_CASE("ZeRO's stages change no bit of the loss, in either precision") {
  const Words base = {GENERATE("precision=fp32", "precision=bf16"), "parallel.dp=2",
                      "train.micro_batch_size=6", "train.optimizer.grad_clip=0"};
  const auto last_loss_with = [&](Words more) {
    more.insert(more.begin(), base.begin(), base.end());
    return train(kModels[1], more)[0]["steps"][2]["loss"].get<double>();
  };
  const double plain = last_loss_with({"parallel.zero=0"});
  for (const Words& each : std::vector<Words>{{"parallel.zero=1"},
                                              {"parallel.zero=2"},
                                              {"parallel.zero=3"},
                                              {"parallel.zero=3", "memory.offload=disk"}}) {
    INFO(join(each, " "));
    CHECK(last_loss_with(each) == plain);
  }
}

TEST_CASE("schedules, memory strategies and offload change no bit, in either precision") {
  const size_t index = GENERATE(0, 1, 2);
  const std::string& model = kModels[index];
  const std::string lora = GENERATE(false, true) ? kAdapters[index] : "lora=false";
  const Words base = {GENERATE("precision=fp32", "precision=bf16"), lora, "parallel={pp: 2}",
                      "train.micro_batch_size=2"};
  const auto weights_with = [&](Words more) {
    more.insert(more.begin(), base.begin(), base.end());
    const std::vector<Json> ranks = train(model, more);
    return ranks[0]["weights"].dump() + ranks[1]["weights"].dump();
  };
  const std::string plain = weights_with({"memory.strategy=basic"});
  for (const Words& each : std::vector<Words>{{"parallel.schedule=zero_bubble"},
                                              {"parallel.schedule=zero_bubble", "memory.strategy=standard"},
                                              {"memory.gradient_checkpointing=true"},
                                              {"memory={strategy: extreme, offload: disk}"}}) {
    INFO(join(each, " "));
    CHECK(weights_with(each) == plain);
  }
}

TEST_CASE("under any codec and options, all copies of a weight agree, and the loss stays near", "[step]") {
  const Words codecs = {"{type: bf16}",
                        "{type: quantize}",
                        "{type: power_sgd, rank: 16}",
                        "{type: top_k, ratio: 1}",
                        "{type: quantize, bits: 1}",
                        "{type: top_k, ratio: 0.2}",
                        "{type: power_sgd, error_feedback: false}"};
  const bool has_lora = GENERATE(false, true);
  if (has_lora && is_testing_gpu()) return;
  const Words lora = has_lora ? kAdapters : Words(2, "lora=false");
  const std::vector<Json> alone = {train(kModels[0], {lora[0]})[0], train(kModels[1], {lora[1]})[0]};
  const int draws_on_cpus = has_lora ? 14 : 35;
  for (int seed = 0; seed < (is_testing_gpu() ? 3 : draws_on_cpus); ++seed) {
    Draw draw(seed);
    Words options = draw.exact_options();
    options[0] = draw("parallel", {"{dp: 2}", "{dp: 3}", "{dp: 3, pp: 2}", "{dp: 2, tp: 2, pp: 2}",
                                   "{dp: 2, cp: 2}", "{dp: 2, tp: 4}"});
    const size_t codec = seed % codecs.size();
    options.push_back("communication.compression=" + codecs[codec]);
    options.push_back(lora[seed % 2]);
    INFO(kModels[seed % 2] << " " << join(options, " "));
    const std::vector<Json> ranks = train(kModels[seed % 2], options);
    check_copies_agree(ranks);
    // The first four lose little or nothing of a gradient. Adam magnifies that, so only the first step tells.
    if (codec < 4)
      CHECK_THAT(ranks[0]["steps"][0]["norm"].get<double>(), near(alone[seed % 2]["steps"][0]["norm"], 1e-3));
    CHECK_THAT(ranks[0]["steps"][2]["loss"].get<double>(), near(alone[seed % 2]["steps"][2]["loss"], 0.02));
  }
}

TEST_CASE("payloads shrink by about each codec's ratio") {
  const std::string model =
      "model.config={vocab_size: 257, n_positions: 32, n_embd: 256, n_layer: 1, n_head: 4}";
  const std::string layout = GENERATE("parallel.dp=2", "parallel.dp=3");
  const double exact = train(model, {layout})[0]["sent"];
  // The matrices have 860,416 elements, and 5,409 rows and columns.
  const double vectors = 0.0045;  // their share, which stays exact
  for (const auto& [codec, share] :
       std::map<std::string, double>{{"{type: bf16}", 0.5},
                                     {"{type: quantize}", 0.254},
                                     {"{type: quantize, bits: 1}", 0.035},
                                     {"{type: top_k, ratio: 0.1}", 0.15},
                                     {"{type: power_sgd, rank: 8}", 8.0 * 5409 / 860416}}) {
    INFO(codec);
    CHECK_THAT(train(model, {layout, "communication.compression=" + codec})[0]["sent"].get<double>() / exact,
               near(share + vectors, 0.05));
  }
}

TEST_CASE("any partition of the batch takes the same step", "[step]") {
  const v1::Job job = job_for({"parallel={dp: 2, pp: 2, schedule: interleaved}",
                               GENERATE("parallel.zero=0", "parallel.zero=3"), "train.global_batch_size=9",
                               "train.micro_batch_size=2", "train.dynamic_batching.enabled=true"});
  const v1::Plan plan = plan_job(job);
  const auto first_step = [&](const BatchPartition& partition) {
    return on_ranks(4, [&](const TestRank& self) -> Json {
      Trainee rank(job, plan, self);
      const StepResult result = rank.runner.train(rank.runner.read_batch(rank.samples, 1, partition), 1);
      return {result.loss(), result.gradient_norm};
    })[0];
  };
  const Json even = first_step({{5, 4}, 2});
  for (const BatchPartition& partition : {BatchPartition{{8, 1}, 1}, BatchPartition{{1, 8}, 8}}) {
    const Json uneven = first_step(partition);
    for (const int i : {0, 1}) CHECK_THAT(uneven[i].get<double>(), near(even[i], 1e-5));
  }
}

}  // namespace tlcoord::test
