#include "worker/engine/model/expert_exchange.h"

#include <algorithm>

namespace tlcoord {
namespace {

enum class Direction { kToExperts, kBack };

void add_parts(const std::vector<ExpertTurn::Run>& runs, const Tensor& tensor,
               std::vector<MemberPart>& parts) {
  for (const ExpertTurn::Run& run : runs) parts.push_back({run.member, tensor.row_range(run.rows)});
}

// Each run is a message of its own, so that it lands sorted by expert, and is not copied again.
void start_move(const Frame& frame, const ExpertTurn& turn, size_t side,
                const std::vector<RoutedTensor>& tensors, Direction direction, Stream& stream) {
  std::vector<MemberPart> outgoing;
  std::vector<MemberPart> incoming;
  for (const RoutedTensor& tensor : tensors) {
    add_parts(turn.own, tensor.own, outgoing);
    add_parts(turn.hosted, tensor.hosted[side], incoming);
  }
  if (direction == Direction::kBack) std::swap(outgoing, incoming);
  frame.ep.all_to_all_v(outgoing, incoming, stream);

  const auto is_remote = [&](const MemberPart& part) { return part.member != frame.ep.rank(); };
  std::erase_if(outgoing, is_remote);
  std::erase_if(incoming, is_remote);
  for (size_t index = 0; index < outgoing.size(); ++index)
    frame.device.copy(outgoing[index].tensor, incoming[index].tensor);
}

}  // namespace

void run_in_turns(const Frame& frame, const std::vector<ExpertTurn>& turns,
                  const std::vector<RoutedTensor>& inputs, const std::vector<RoutedTensor>& results,
                  const std::function<void(size_t)>& compute) {
  if (frame.ep.size() == 1) {
    TL_ASSERT(turns.size() == 1);
    return compute(0);
  }
  Stream& kernels = frame.device.compute_stream();
  Stream& transfers = frame.overlaps ? frame.device.tp_stream() : kernels;
  const auto send = [&](size_t index) {
    start_move(frame, turns[index], index % 2, inputs, Direction::kToExperts, transfers);
  };
  const auto send_back = [&](size_t index) {
    start_move(frame, turns[index], index % 2, results, Direction::kBack, transfers);
  };

  run_after(kernels, transfers);
  send(0);
  for (size_t index = 0; index < turns.size(); ++index) {
    run_after(transfers, kernels);
    run_after(kernels, transfers);
    if (index + 1 < turns.size()) send(index + 1);
    if (index > 0) send_back(index - 1);
    if (turns[index].hosted_rows() > 0) compute(index);
  }
  run_after(kernels, transfers);
  send_back(turns.size() - 1);
  run_after(transfers, kernels);
}

}  // namespace tlcoord
