#include "common/plan/program.h"

#include <map>
#include <set>

#include "common/base/error.h"
#include "common/plan/settings.h"
#include "common/plan/timetable.h"

namespace tlcoord {
namespace {

// Hands out the lowest free index to a key until it is released.
class Pool {
 public:
  int take(int key) {
    const int index = free_.empty() ? size_++ : free_.extract(free_.begin()).value();
    return held_[key] = index;
  }
  int held_by(int key) const { return held_.at(key); }
  void release(int key) { free_.insert(held_.extract(key).mapped()); }
  int size() const { return size_; }

 private:
  std::set<int> free_;
  std::map<int, int> held_;
  int size_ = 0;
};

class StageLowering {
 public:
  StageLowering(int stage, const Timetable& timetable) : stage_(stage), timetable_(timetable) {}

  // Both ends place a transfer at the same time. All stages then meet in one global order, which is why
  // blocking sends cannot deadlock.
  Program run(const std::vector<Pass>& passes) {
    std::map<int, Moment> timeline;
    for (const Pass pass : passes) {
      const StagePass own{stage_, pass};
      timeline[timetable_.start_of(own)].pass = pass;
      if (const auto from = timetable_.source_of(own))
        timeline[timetable_.meeting(*from, own)].before.push_back({{false, from->stage, from->pass}, pass});
      if (const auto to = timetable_.target_of(own))
        timeline[timetable_.meeting(own, *to)].before.push_back({{true, to->stage, pass}, pass});
    }
    for (auto& [time, moment] : timeline) {
      if (!moment.before.empty()) add_exchange(std::move(moment.before));
      if (moment.pass) add_compute(*moment.pass, passes.back().kind);
    }
    program_.slots = slots_.size();
    program_.boundary_buffers = buffers_.size();
    return std::move(program_);
  }

 private:
  struct Handover {
    Transfer transfer;
    Pass own;  // that gives or takes it here
  };
  struct Moment {
    std::vector<Handover> before;
    std::optional<Pass> pass;
  };

  int input_of(Pass pass) const { return 2 * timetable_.key_of(pass); }
  int output_of(Pass pass) const { return input_of(pass) + 1; }

  void add_exchange(std::vector<Handover> handovers) {
    // Messages between two stages pair up in order.
    std::sort(handovers.begin(), handovers.end(),
              [](const Handover& a, const Handover& b) { return a.transfer.pass < b.transfer.pass; });
    Exchange exchange;
    for (auto& [transfer, own] : handovers) {
      transfer.buffer = transfer.is_send ? buffers_.held_by(output_of(own)) : buffers_.take(input_of(own));
      exchange.transfers.push_back(transfer);
    }
    for (const auto& [transfer, own] : handovers) {
      if (transfer.is_send) buffers_.release(output_of(own));
    }
    program_.instructions.emplace_back(std::move(exchange));
  }

  void add_compute(Pass pass, Pass::Kind last_kind) {
    const int holder = timetable_.key_of({Pass::kForward, pass.micro_batch, pass.chunk});
    Compute compute{.pass = pass,
                    .slot = pass.kind == Pass::kForward ? slots_.take(holder) : slots_.held_by(holder)};
    if (timetable_.target_of({stage_, pass})) compute.output = buffers_.take(output_of(pass));
    if (timetable_.source_of({stage_, pass})) {
      compute.input = buffers_.held_by(input_of(pass));
      buffers_.release(input_of(pass));
    }
    if (pass.kind == last_kind) slots_.release(holder);
    program_.instructions.emplace_back(compute);
  }

  int stage_;
  const Timetable& timetable_;
  Pool slots_;
  Pool buffers_;
  Program program_;
};

// Cuts the chunk's last pass where each of its buckets is complete.
void reduce_within_last_pass(std::vector<Instruction>& instructions, const std::vector<Bucket>& buckets,
                             int chunk, Range blocks) {
  const auto is_of_chunk = [&](const Instruction& each) {
    const auto* compute = std::get_if<Compute>(&each);
    return compute != nullptr && compute->pass.chunk == chunk;
  };
  const auto last = std::find_if(instructions.rbegin(), instructions.rend(), is_of_chunk).base() - 1;
  Compute part = std::get<Compute>(*last);
  std::vector<Instruction> parts;
  int64_t lowest_done = blocks.end;
  const auto run_down_to = [&](int64_t block) {
    if (block >= lowest_done) return;
    part.blocks = Range{block, lowest_done};
    part.is_continued = block > blocks.begin;
    parts.emplace_back(part);
    lowest_done = block;
  };
  for (const Bucket& bucket : buckets) {
    if (!blocks.contains(bucket.ready_after)) continue;
    run_down_to(bucket.ready_after);
    parts.emplace_back(Reduce{bucket});
  }
  run_down_to(blocks.begin);
  instructions.insert(instructions.erase(last), parts.begin(), parts.end());
}

}  // namespace

std::vector<Program> lower(const PassOrder& order) {
  const Timetable timetable(order);
  std::vector<Program> programs;
  for (int stage = 0; stage < std::ssize(order); ++stage)
    programs.push_back(StageLowering(stage, timetable).run(order[stage]));
  return programs;
}

std::vector<Program> programs_of(const v1::Plan& plan) {
  if (mode_of(plan) == Mode::kDecoding)
    return std::vector(plan.pp(), Program{.slots = 1, .boundary_buffers = plan.pp() > 1 ? 2 : 0});
  const PipelineShape shape{plan.pp(), most_micro_batches(plan), virtual_stages(plan)};
  return lower(mode_of(plan) == Mode::kTraining ? training_order(plan.schedule(), shape)
                                                : forward_order(shape));
}

Program part_of(Program program, int micro_batches, bool only_forward) {
  const auto is_left_out = [&](Pass pass) {
    return pass.micro_batch >= micro_batches || (only_forward && pass.kind != Pass::kForward);
  };
  for (Instruction& instruction : program.instructions) {
    if (auto* exchange = std::get_if<Exchange>(&instruction))
      std::erase_if(exchange->transfers,
                    [&](const Transfer& transfer) { return is_left_out(transfer.pass); });
  }
  std::erase_if(program.instructions, [&](const Instruction& instruction) {
    if (const auto* compute = std::get_if<Compute>(&instruction)) return is_left_out(compute->pass);
    const auto* exchange = std::get_if<Exchange>(&instruction);
    return exchange != nullptr && exchange->transfers.empty();
  });
  return program;
}

Program in_rounds(const Program& program, int per_round, int micro_batches, bool only_forward) {
  Program all{.slots = program.slots, .boundary_buffers = program.boundary_buffers};
  for (int first = 0; first < micro_batches; first += per_round) {
    for (Instruction& instruction : part_of(program, micro_batches - first, only_forward).instructions) {
      if (auto* compute = std::get_if<Compute>(&instruction)) {
        compute->pass.micro_batch += first;
      } else {
        for (Transfer& transfer : std::get<Exchange>(instruction).transfers)
          transfer.pass.micro_batch += first;
      }
      all.instructions.push_back(std::move(instruction));
    }
  }
  return all;
}

void add_reductions(Program& program, const std::vector<Bucket>& buckets,
                    const std::vector<Range>& blocks_of_chunks, bool overlap) {
  if (!overlap) {
    for (const Bucket& bucket : buckets) program.instructions.emplace_back(Reduce{bucket});
    return;
  }
  for (int index = 0; index < std::ssize(blocks_of_chunks); ++index)
    reduce_within_last_pass(program.instructions, buckets, index, blocks_of_chunks[index]);
}

}  // namespace tlcoord
