#include <array>
#include <map>

#include "common/base/error.h"
#include "common/plan/program.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

class Player {
 public:
  Player(const std::vector<Program>& programs, int replicas)
      : programs_(programs),
        pipeline_length_(static_cast<int>(programs.size()) / replicas),
        stages_(programs.size()) {}

  Playback run() {
    for (bool advanced = true; advanced;) {
      advanced = false;
      for (int stage = 0; stage < std::ssize(stages_); ++stage) {
        while (advance(stage)) advanced = true;
      }
    }
    Playback result;
    for (size_t stage = 0; stage < stages_.size(); ++stage) {
      if (stages_[stage].next < programs_[stage].instructions.size()) {
        throw Error("the schedule deadlocks: stage {} waits at instruction {}", stage, stages_[stage].next);
      }
      result.stages.push_back(std::move(stages_[stage].runs));
      result.end = std::max(result.end, stages_[stage].clock);
    }
    return result;
  }

 private:
  struct Stage {
    size_t next = 0;
    int64_t clock = 0;
    std::vector<Playback::Run> runs;
    std::vector<size_t> tickets;         // the place in its link of each transfer now posted
    std::vector<ShardMove> collectives;  // that it has entered
    bool is_in_collective = false;
  };
  struct Post {
    Pass pass;
    int64_t time;
  };
  using Link = std::array<std::vector<Post>, 2>;  // receives and sends, which pair up in order

  std::vector<Post>& posts(int stage, const Transfer& transfer, bool sends) {
    const int peer = stage - stage % pipeline_length_ + transfer.peer;
    return links_[transfer.is_send ? std::pair(stage, peer) : std::pair(peer, stage)][sends ? 1 : 0];
  }

  bool advance(int index) {
    Stage& stage = stages_[index];
    if (stage.next == programs_[index].instructions.size()) return false;
    const Instruction& instruction = programs_[index].instructions[stage.next];
    if (const auto* compute = std::get_if<Compute>(&instruction);
        compute != nullptr && !compute->is_continued) {
      stage.runs.push_back({compute->pass, stage.clock});
      stage.clock += compute->pass.duration();
    }
    if (const auto* exchange = std::get_if<Exchange>(&instruction)) {
      if (stage.tickets.empty()) {
        post(index, *exchange);
        return true;
      }
      if (!complete(index, *exchange)) return false;
    }
    if (const auto* move = std::get_if<ShardMove>(&instruction); move != nullptr && move->is_collective()) {
      if (!stage.is_in_collective) {
        stage.collectives.push_back(*move);
        stage.is_in_collective = true;
        return true;
      }
      if (!have_all_entered(index)) return false;
      stage.is_in_collective = false;
    }
    ++stage.next;
    return true;
  }

  // Whether this stage of every replica has come to the collective that stage `index` is in.
  bool have_all_entered(int index) const {
    const std::vector<ShardMove>& own = stages_[index].collectives;
    for (size_t other = index % pipeline_length_; other < stages_.size(); other += pipeline_length_) {
      const std::vector<ShardMove>& theirs = stages_[other].collectives;
      if (theirs.size() < own.size()) return false;
      if (theirs[own.size() - 1] != own.back())
        throw Error("the replicas of stage {} disagree on the order of their collectives",
                    index % pipeline_length_);
    }
    return true;
  }

  void post(int index, const Exchange& exchange) {
    TL_ASSERT(!exchange.transfers.empty());
    for (const Transfer& transfer : exchange.transfers) {
      std::vector<Post>& mine = posts(index, transfer, transfer.is_send);
      stages_[index].tickets.push_back(mine.size());
      mine.push_back({transfer.pass, stages_[index].clock});
    }
  }

  bool complete(int index, const Exchange& exchange) {
    Stage& stage = stages_[index];
    for (size_t i = 0; i < exchange.transfers.size(); ++i) {
      const Transfer& transfer = exchange.transfers[i];
      const std::vector<Post>& theirs = posts(index, transfer, !transfer.is_send);
      if (stage.tickets[i] >= theirs.size()) return false;
      const Post& match = theirs[stage.tickets[i]];
      if (match.pass != transfer.pass)
        throw Error("stages {} and {} disagree on the order of their transfers", index, transfer.peer);
      stage.clock = std::max(stage.clock, match.time);
    }
    stage.tickets.clear();
    return true;
  }

  const std::vector<Program>& programs_;
  int pipeline_length_;
  std::vector<Stage> stages_;
  std::map<std::pair<int, int>, Link> links_;  // by sender and receiver
};

}  // namespace

double Playback::bubble_fraction() const {
  double busy = 0;
  for (const std::vector<Run>& runs : stages) {
    for (const Run& run : runs) busy += run.pass.duration();
  }
  return end > 0 ? 1 - busy / static_cast<double>(end * std::ssize(stages)) : 0;
}

Playback verify(const std::vector<Program>& programs, int replicas) {
  return Player(programs, replicas).run();
}

Playback play_step(const v1::Plan& plan, std::vector<Program> programs) {
  for (Program& program : programs) program = part_of(std::move(program), plan.micro_batches());
  return verify(programs);
}

}  // namespace tlcoord
