#include <algorithm>

#include "common/base/error.h"
#include "common/plan/settings.h"
#include "common/plan/shard_moves.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

// Follows what lies in one of the two buffers.
class BufferLedger {
 public:
  enum State { kInFlight, kGathered, kWritten, kReduced };

  BufferLedger(const char* contents, int64_t capacity) : contents_(contents), capacity_(capacity) {}

  // Only gathered weights may be overwritten.
  void put(int64_t block, int64_t at, int64_t size, State state) {
    const Range span{at, at + size};
    require(at >= 0 && span.end <= capacity_, block, "lie outside their buffer");
    std::erase_if(entries_, [&](const Entry& entry) {
      const bool overlaps = !intersect(entry.span, span).empty();
      require(!overlaps || entry.state == kGathered, entry.block, "are overwritten too early");
      return overlaps;
    });
    entries_.push_back({block, span, state});
  }

  void change(int64_t block, int64_t at, State from, State to) { find(block, at, from)->state = to; }
  void remove(int64_t block, int64_t at, State state) { entries_.erase(find(block, at, state)); }

  void land_all_as(State state) {
    for (Entry& entry : entries_) {
      if (entry.state == kInFlight) entry.state = state;
    }
  }

  void require_settled() const {
    for (const Entry& entry : entries_) require(entry.state == kGathered, entry.block, "are left unfinished");
  }

 private:
  struct Entry {
    int64_t block;
    Range span;
    State state;
  };

  std::vector<Entry>::iterator find(int64_t block, int64_t at, State state) {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.block == block && entry.span.begin == at && entry.state == state;
    });
    require(found != entries_.end(), block, "are used before they are ready");
    return found;
  }

  void require(bool holds, int64_t block, const char* fault) const {
    if (!holds) throw Error("the {} of block {} {}", contents_, block, fault);
  }

  const char* contents_;
  int64_t capacity_;
  std::vector<Entry> entries_;
};

}  // namespace

void verify_shard_moves(const Program& program, const ShardBuffers& buffers) {
  BufferLedger weights("weights", buffers.size.weight_bytes);
  BufferLedger gradients("gradients", buffers.size.gradient_elements);
  for (const Instruction& instruction : program.instructions) {
    if (const auto* compute = std::get_if<Compute>(&instruction); compute != nullptr && compute->place) {
      const auto& [block, weights_at, gradients_at] = *compute->place;
      if (weights_at) weights.change(block, *weights_at, BufferLedger::kGathered, BufferLedger::kGathered);
      if (gradients_at)
        gradients.put(block, *gradients_at, buffers.by_block.at(block).gradient_elements,
                      BufferLedger::kWritten);
    }
    const auto* move = std::get_if<ShardMove>(&instruction);
    if (move == nullptr) continue;
    switch (move->kind) {
      case ShardMove::kGather:
        weights.put(move->block, move->at, buffers.by_block.at(move->block).weight_bytes,
                    BufferLedger::kInFlight);
        break;
      case ShardMove::kReduceScatter:
        gradients.change(move->block, move->at, BufferLedger::kWritten, BufferLedger::kInFlight);
        break;
      case ShardMove::kAwait:
        weights.land_all_as(BufferLedger::kGathered);
        gradients.land_all_as(BufferLedger::kReduced);
        break;
      case ShardMove::kAccumulate: gradients.remove(move->block, move->at, BufferLedger::kReduced); break;
    }
  }
  weights.require_settled();
  gradients.require_settled();
}

void verify_sharded_step(const v1::Plan& plan) {
  if (!shards_gradients(plan)) return;
  const ModelSpec model(plan.architecture());
  std::vector<Program> programs = programs_of(plan);
  for (int stage = 0; stage < plan.pp(); ++stage) {
    const ShardBuffers buffers =
        lay_out_shard_buffers(plan, lay_out_parameters(plan, Coordinate().with(Axis::kPp, stage)));
    programs[stage] = with_shard_moves(part_of(programs[stage], plan.micro_batches()), plan, model, stage,
                                       buffers, Mode::kTraining);
    verify_shard_moves(programs[stage], buffers);
  }
  for (int stage = 0; stage < plan.pp(); ++stage)
    programs.push_back(part_of(programs[stage], plan.micro_batches() - 1));
  verify(programs, /*replicas=*/2);
}

}  // namespace tlcoord
