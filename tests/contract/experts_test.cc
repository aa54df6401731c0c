// Training steps of a mixture of experts, with and without expert parallelism.

#include "common/base/text.h"
#include "tests/contract/draws.h"
#include "tests/contract/uneven_samples.h"

namespace tlcoord::test {
namespace {

std::string model(const std::string& keys) {
  return "model.config={vocab_size: 257, max_position_embeddings: 32, hidden_size: 16, num_attention_heads: "
         "4, "
         "num_key_value_heads: 2, " +
         keys + "}";
}

// The emulation is slow, so its models have fewer layers, and its batches fewer samples.
Words models() {
  const int layers = is_testing_gpu() ? 4 : 6;
  return {model(fmt::format(
              "model_type: qwen3_moe, num_hidden_layers: {}, mlp_only_layers: [1], intermediate_size: 24, "
              "num_experts: 12, num_experts_per_tok: 3, moe_intermediate_size: 8",
              layers)),
          model(fmt::format(
              "model_type: mixtral, num_hidden_layers: {}, num_local_experts: 12, intermediate_size: 12",
              layers))};
}

Words base_for(const std::string& config) {
  return {config, is_testing_gpu() ? "train.global_batch_size=6" : "train.global_batch_size=11",
          "train.optimizer.lr=1e-3", "train.router_aux_loss=0.3"};
}

Words joined(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

void check_like(const Json& alone, const Words& settings, const SampleSource& samples = MaskedSamples()) {
  INFO(join(settings, " "));
  const std::vector<Json> ranks = train_three_steps(settings, samples);
  check_copies_agree(ranks);
  check_same_steps(ranks[0], alone, 1e-5);
}

// Every logit of the routers is 0, and the first expert is the MLP that a dense model would have.
void crowding_weights(const ParameterSpec& tensor, const Box& box, float* out) {
  ParameterSpec dense = tensor;
  if (tensor.expert == 0) dense.name.erase(dense.name.find("experts.0."), std::string("experts.0.").size());
  random_weights(0)(dense, box, out);
  if (tensor.name.ends_with("router.weight")) std::fill_n(out, box.elements(), 0);
}

}  // namespace

TEST_CASE("with experts, any layout with any exact options takes the steps of one rank", "[experts]") {
  const bool has_lora = GENERATE(false, true);
  for (int index = 0; index < (has_lora ? 1 : 2); ++index) {
    const Words base = joined(base_for(models()[index]), {has_lora ? "lora={rank: 4}" : "lora=false"});
    const Json alone = train_three_steps(base)[0];
    for (int seed = 0; seed < seeds() / 2; ++seed) {
      Draw draw(4 * seed + index + (has_lora ? 2 : 0));
      Words options = draw.sharded_options();
      if (seed % 4 < 3) {
        options[0] =
            draw("parallel",
                 {"{ep: 2}", "{ep: 3}", "{ep: 4}", "{dp: 4, ep: 2}", "{dp: 6, ep: 3}", "{ep: 2, tp: 2}",
                  "{ep: 2, pp: 2}", "{ep: 2, cp: 3}", "{ep: 2, tp: 2, pp: 2}", "{dp: 4, ep: 2, cp: 2}",
                  "{dp: 4, ep: 2, tp: 2}", "{ep: 2, cp: 2, pp: 2}", "{ep: 4, zero_group: 2}",
                  "{dp: 6, ep: 2, zero_group: 3}", "{dp: 4, ep: 2, zero_group: 2}"});
      }
      check_like(alone, joined(base, options));
    }
  }
}

TEST_CASE("the auxiliary loss of packed sequences does not depend on how they are dealt out") {
  const Words base = {models()[0], "train.global_batch_size=4", "train.router_aux_loss=0.3",
                      "data.document_mask=true"};
  const UnevenSamples samples(32, 3, false);
  const Json alone = train_three_steps(base, samples)[0];
  // Replicas then have different numbers of micro-batches, and some more than the plan holds at once.
  for (const char* layout :
       {"parallel={ep: 4}", "parallel={ep: 2, cp: 3, zero: 3}",
        "parallel={ep: 3, pp: 2, schedule: interleaved}", "parallel={ep: 2, tp: 2, sequence_parallel: true}"})
    check_like(alone, joined(base, {layout, "train.micro_batch_size=1"}), samples);
}

// train_three_steps checks that each rank has allocated exactly its planned bytes.
TEST_CASE("a router that sends every token to one expert trains as a dense model does, in the planned memory",
          "[experts]") {
  const std::string shape =
      "num_hidden_layers: 2, intermediate_size: 12, rms_norm_eps: 1e-5, rope_theta: 1e4, sliding_window: "
      "null, ";
  const Words batch = {"train.global_batch_size=6", "train.optimizer.lr=1e-3"};
  const Json dense = train_three_steps(joined(batch, {model(shape + "model_type: mistral")}))[0];
  const Words base =
      joined(batch, {model(shape + "model_type: mixtral, num_local_experts: 6, num_experts_per_tok: 1"),
                     "train.router_aux_loss=0"});
  for (const Words& layout :
       {Words{}, Words{"parallel.ep=3"}, Words{"parallel={ep: 6, zero: 3}", "memory.strategy=aggressive"},
        Words{"parallel={ep: 2, tp: 2, pp: 2}"}}) {
    CAPTURE(layout);
    const Json crowded = train_three_steps(joined(base, layout), MaskedSamples(), crowding_weights)[0];
    check_same_steps(crowded, dense, 1e-5);
    CHECK(crowded["steps"][2]["max_load"].get<double>() == 6);
    CHECK(crowded["steps"][2]["min_load"].get<double>() == 0);
  }
}

TEST_CASE("with experts, schedules, memory strategies and overlap change no bit, in either precision") {
  const Words base = joined(base_for(models()[0]), {GENERATE("precision=fp32", "precision=bf16"),
                                                    GENERATE("parallel={pp: 2}", "parallel={ep: 2, pp: 2}"),
                                                    "train.micro_batch_size=2"});
  const auto weights_with = [&](const Words& more) {
    std::string all;
    for (const Json& rank : train_three_steps(joined(base, more))) all += rank["weights"].dump();
    return all;
  };
  const std::string plain = weights_with({"memory.strategy=basic"});
  for (const Words& each :
       {Words{"parallel.schedule=zero_bubble", "memory.strategy=standard"},
        Words{"memory={strategy: extreme, offload: disk}"}, Words{"communication.overlap=false"}}) {
    CAPTURE(each);
    CHECK(weights_with(each) == plain);
  }
}

TEST_CASE("gradient compression covers the experts' own groups") {
  const Words base = base_for(models()[1]);
  const Json alone = train_three_steps(base)[0];
  for (const std::string codec : {"{type: bf16}", "{type: quantize}", "{type: power_sgd, rank: 16}"}) {
    for (const char* layout :
         {"parallel={ep: 2}", "parallel={dp: 4, ep: 2, zero: 1}", "parallel={dp: 6, ep: 2}"}) {
      CAPTURE(codec, layout);
      const std::vector<Json> ranks =
          train_three_steps(joined(base, {layout, "communication.compression=" + codec}));
      check_copies_agree(ranks);
      CHECK_THAT(ranks[0]["steps"][0]["norm"].get<double>(), near(alone["steps"][0]["norm"], 1e-3));
      CHECK_THAT(ranks[0]["steps"][2]["loss"].get<double>(), near(alone["steps"][2]["loss"], 0.02));
    }
  }
}

TEST_CASE("a sparse layer waits for the GPU once for a micro-batch, and allocates nothing",
          "[.][emulated experts]") {
  const Words settings = {model("model_type: mixtral, num_hidden_layers: 2, intermediate_size: 8"),
                          "parallel.ep=2", "train.global_batch_size=4", "train.micro_batch_size=1",
                          GENERATE("memory.strategy=basic", "memory.strategy=aggressive")};
  // Two layers and two micro-batches; and then the batch's totals, the experts' loads, and any step's three.
  CHECK(waits_and_allocations(settings) == Words(2, "[9,0]"));
}

}  // namespace tlcoord::test
