// A rank's state on its way to a shard and back.

#include "tests/contract/trainee.h"
#include "worker/engine/checkpoint/shard_writer.h"

namespace tlcoord::test {
namespace {

ShardWriter writer_for(Device& device, const ModelState& state) {
  return {device, is_testing_gpu(), state, {state.ownership(), {}}, 2};
}

void fill_randomly(ModelState& state) {
  for (const Role role : kRoles) state.load(role, random_weights(static_cast<int>(role)));
}

void restore(const File& shard, ModelState& state) {
  ShardSet shards("the snapshot");
  shards.add(map_shard(shard));
  state.load(shards, false, 4);
}

void refuse_notice(const std::string& notice) { throw Error("{}", notice); }

}  // namespace

TEST_CASE("a restore gives back the state, and pinned memory gets the bytes that a file does", "[step]") {
  const std::string precision = GENERATE("precision=fp32", "precision=bf16");
  const std::string offload = GENERATE("memory.offload=none", "memory.offload=cpu", "memory.offload=disk");
  // The embedding spans several of the blocks that are read and written.
  const v1::Plan plan = plan_job(job_for({precision, offload, "model.config.vocab_size=9001"}));
  const auto body = [&](const TestRank& self) -> Json {
    ModelState saved(self.device, plan, 0), restored(self.device, plan, 0);
    fill_randomly(saved);
    File pinned = File::in_memory("pinned"), plain = File::in_memory("plain");
    ShardWriter writer = writer_for(self.device, saved);
    writer.pin(pinned, refuse_notice);
    const uint64_t before = writer.write(pinned, {}, {});
    restore(pinned, restored);
    const uint64_t after = writer_for(self.device, restored).write(plain, {}, {});
    const auto working_copy = [&](const ModelState& state) {
      return Buffers(self.device).checksum_of(state.weights({0, state.layout().elements}));
    };
    return {before == after, MappedFile(pinned).bytes() == MappedFile(plain).bytes(),
            working_copy(saved) == working_copy(restored)};
  };
  CHECK(on_ranks(1, body)[0].dump() == "[true,true,true]");
}

TEST_CASE("a snapshot of 256 MiB waits for the GPU once, and its restore fewer than 50 times",
          "[.][emulated step]") {
  const v1::Plan plan = plan_job(
      job_for({"precision=bf16",
               "model.config={vocab_size: 20000, n_positions: 32, n_embd: 384, n_layer: 9, n_head: 6}"}));
  const Json outcome = on_ranks(1, [&](const TestRank& self) -> Json {
    const auto waits_of = [](const std::function<void()>& work) {
      const int before = emulator_count("emulated_host_waits");
      work();
      return emulator_count("emulated_host_waits") - before;
    };
    ModelState state(self.device, plan, 0);
    self.device.compute_stream().synchronize();
    File pinned = File::in_memory("pinned"), plain = File::in_memory("plain");
    ShardWriter writer = writer_for(self.device, state);
    writer.pin(pinned, refuse_notice);
    return {{"bytes", pinned.size()},
            {"snapshot", waits_of([&] { writer.write(pinned, {}, {}); })},
            {"unpinned", waits_of([&] { writer.write(plain, {}, {}); })},
            {"restore", waits_of([&] { restore(pinned, state); })}};
  })[0];
  INFO(outcome.dump());
  CHECK(outcome["bytes"] >= 256 << 20);
  CHECK(outcome["snapshot"] == 1);
  CHECK(outcome["unpinned"] < 50);
  CHECK(outcome["restore"] < 50);
}

}  // namespace tlcoord::test
