#include <rapidcheck.h>

#include <map>

#include "common/plan/planner.h"
#include "common/plan/program.h"
#include "tests/support/catch.h"
#include "tests/support/jobs.h"

namespace tlcoord::test {
namespace {

v1::Plan plan_with(const std::vector<std::string>& overrides) { return plan_job(small_job(overrides)); }

// Follows each buffer and slot through a program, and fails if one is read after it was overwritten.
void check_dataflow(const Program& program) {
  std::map<int, Pass> buffers;
  std::map<int, int> slots;
  bool is_sound = true;
  for (const Instruction& instruction : program.instructions) {
    if (const auto* compute = std::get_if<Compute>(&instruction)) {
      is_sound &= compute->input == kNoBuffer ||
                  (buffers.at(compute->input) == compute->pass && compute->input != compute->output);
      if (compute->output != kNoBuffer) buffers[compute->output] = compute->pass;
      if (!compute->pass.backward) slots[compute->slot] = compute->pass.micro_batch;
      is_sound &= slots.at(compute->slot) == compute->pass.micro_batch;
      continue;
    }
    for (const bool sends : {false, true}) {
      for (const Transfer& transfer : std::get<Exchange>(instruction).transfers) {
        if (!transfer.is_send && !sends) buffers[transfer.buffer] = transfer.pass;
        if (sends) is_sound &= buffers.at(transfer.buffer) == transfer.pass;
      }
    }
  }
  REQUIRE(is_sound);
}

}  // namespace

TEST_CASE("a refusal gives the numbers and layouts that would work") {
  CHECK_THROWS_WITH(plan_with({"parallel={dp: 2, tp: 2}", "resources.world_size=6"}),
                    has("dp 2 × tp 2 × pp 1 is 4 ranks, but resources.world_size is 6") &&
                        has("would work: dp 3 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.tp=4", "resources.world_size=6"}),
                    has("does not divide resources.world_size, 6"));
  CHECK_THROWS_WITH(plan_with({"parallel={dp: 2, tp: 3}"}),
                    has("tp 3 does not divide the model's 4 attention heads") && has("dp 3 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.tp=4", "model.config.n_inner=18"}),
                    has("MLP width of 18") && has("dp 2 × tp 2 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.pp=3", "model.config.n_layer=2"}),
                    has("the model has 2 layers") && has("dp 3 × tp 1 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"parallel.dp=11"}),
                    has("train.global_batch_size is 10") && has("dp 10 × tp 1 × pp 1"));
  CHECK_THROWS_WITH(plan_with({"resources.max_memory_per_device=300KiB"}),
                    has("max_memory_per_device is 300.0 KiB") && has("(2 ranks)"));
  CHECK_THROWS_WITH(plan_with({"data.sequence_length=17"}), has("only 16 positions"));
  CHECK(plan_with({"parallel.tp=2", "resources.world_size=6"}).dp() == 3);
}

TEST_CASE("an automatic micro-batch shrinks to fit the memory limit") {
  const v1::Plan roomy = plan_with({});
  const v1::Plan tight =
      plan_with({fmt::format("resources.max_memory_per_device={}", peak_memory(roomy) - 1)});
  CHECK(roomy.micro_batch_size() == 10);
  CHECK(tight.micro_batch_size() == 5);
  CHECK(peak_memory(tight) < peak_memory(roomy));
}

TEST_CASE("1f1b holds fewer activations than gpipe") {
  const auto activations = [](const std::string& schedule) {
    return plan_with({"parallel.pp=2", "parallel.schedule=" + schedule}).stages(0).memory().activations();
  };
  CHECK(3 * activations("1f1b") < activations("gpipe"));
}

TEST_CASE("every element of every tensor has exactly one owner") {
  const v1::Job base = small_job({"model.config.n_embd=8", "model.config.vocab_size=23"});
  CHECK(rc::check([&] {
    v1::Job job = base;
    job.mutable_parallel()->set_dp(*rc::gen::element(1, 2, 3));
    job.mutable_parallel()->set_tp(*rc::gen::element(1, 2, 4));
    job.mutable_parallel()->set_pp(*rc::gen::element(1, 2, 3, 4, 5));
    const v1::Plan plan = plan_job(job);
    const Mesh mesh = Mesh::of(plan);

    std::map<std::string, std::vector<int>> owners;
    for (const LogicalTensor& tensor : describe(plan.architecture()))
      owners[tensor.name].resize(tensor.rows * tensor.cols);
    for (int rank = 0; rank < mesh.size(); ++rank) {
      const Coordinate at = mesh.coordinate_of(rank);
      const ParameterLayout layout = lay_out_parameters(plan, at);
      RC_ASSERT(mesh.rank_at(at) == rank);
      RC_ASSERT(4 * layout.elements == plan.stages(at.pp).memory().parameters());
      int64_t used = 0;
      for (const Piece& piece : layout.pieces) {
        RC_ASSERT(piece.offset >= std::exchange(used, piece.span().end));
        for (int64_t row = piece.box.rows.begin; piece.owned && row < piece.box.rows.end; ++row) {
          for (int64_t col = piece.box.cols.begin; col < piece.box.cols.end; ++col)
            ++owners[piece.tensor.name][row * piece.tensor.cols + col];
        }
      }
    }
    for (const auto& entry : owners) RC_ASSERT(entry.second == std::vector<int>(entry.second.size(), 1));
  }));
}

TEST_CASE("schedules are free of deadlock and have the published bubble") {
  for (const v1::Schedule schedule : {v1::SCHEDULE_GPIPE, v1::SCHEDULE_1F1B}) {
    for (int stages = 1; stages <= 9; ++stages) {
      for (int batches = 1; batches <= 20; ++batches) {
        INFO(schedule_name(schedule) << " with " << stages << " stages and " << batches << " micro-batches");
        const std::vector<Program> programs = lower(training_order(schedule, stages, batches));
        REQUIRE_THAT(1 - verify(programs), near(batches / (batches + stages - 1.0), 1e-12));
        const std::vector<Program> forward_only = lower(forward_order(stages, batches));
        verify(forward_only);
        for (int stage = 0; stage < stages; ++stage) {
          check_dataflow(programs[stage]);
          check_dataflow(forward_only[stage]);
          REQUIRE(programs[stage].slots ==
                  (schedule == v1::SCHEDULE_GPIPE ? batches : std::min(batches, stages - stage)));
          // Validation, and replicas with a smaller share, run in the buffers of the largest training
          // program.
          REQUIRE(forward_only[stage].boundary_buffers <= programs[stage].boundary_buffers);
          REQUIRE(programs[stage].boundary_buffers <=
                  lower(training_order(schedule, stages, batches + 1))[stage].boundary_buffers);
        }
      }
    }
  }
}

TEST_CASE("the verifier finds a deadlock and a mismatch") {
  const auto program = [](std::initializer_list<Transfer> transfers) {
    Program one_by_one;
    for (const Transfer& transfer : transfers) one_by_one.instructions.emplace_back(Exchange{{transfer}});
    return one_by_one;
  };
  const Pass first{false, 0};
  const Pass second{false, 1};
  CHECK_THROWS_WITH(verify({program({{true, 1, first}, {false, 1, second}}),
                            program({{true, 0, second}, {false, 0, first}})}),
                    has("deadlocks"));
  CHECK_THROWS_WITH(verify({program({{true, 1, first}}), program({{false, 0, second}})}), has("disagree"));
}

TEST_CASE("with overlap a bucket is reduced as soon as its gradients are complete, and no sooner") {
  const v1::Plan plan = plan_with({});
  const ParameterLayout layout = lay_out_parameters(plan, {});
  const bool overlap = GENERATE(true, false);
  Program program = lower(training_order(v1::SCHEDULE_1F1B, 1, 2))[0];
  add_reductions(program, cut_into_buckets(layout, 4096), 7, overlap);

  int64_t lowest_done = 7;
  int64_t reduced_from = layout.elements;
  int early = 0;
  for (const Instruction& instruction : program.instructions) {
    if (const auto* compute = std::get_if<Compute>(&instruction)) {
      if (compute->pass == Pass{true, 1}) lowest_done = compute->units.value_or(Range()).begin;
      continue;
    }
    const Range span = std::get<Reduce>(instruction).span;
    CHECK(span.end == std::exchange(reduced_from, span.begin));
    for (const Piece& piece : layout.pieces)
      REQUIRE((intersect(piece.span(), span).empty() || piece.unit >= lowest_done));
    early += lowest_done > 0 ? 1 : 0;
  }
  CHECK(reduced_from == 0);
  CHECK((overlap ? early > 10 : early == 0));
}

}  // namespace tlcoord::test
