#include "worker/engine/model/moe.h"

#include "worker/engine/model/tp_collectives.h"

namespace tlcoord {
namespace {

using Hosted = MoeSpec::TurnBuffers;

}  // namespace

Moe::Moe(const MoeSpec& spec, const MoeSpec::Buffers& buffers, const ParameterLayout& layout)
    : spec_(spec),
      buffers_(buffers),
      norm_(spec.norm, layout),
      router_(find_weight(layout, spec.router_name())),
      up_(find_weight(layout, spec.weight_name(layout.first_expert, "up"))),
      down_(find_weight(layout, spec.weight_name(layout.first_expert, "down"))) {}

void Moe::forward(const Frame& frame, Tensor x, std::optional<Tensor> y) {
  ExpertKernels& kernels = frame.device.expert_kernels();
  const TpCollectives tp(frame);
  const Routes routes = routes_in(frame);

  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
  const Tensor normed = tp.gather(frame[buffers_.normed]);                           // [T, hidden]
  frame.kernels.linear(normed, frame[router_].value, {}, {}, routes.probabilities);  // [T, experts]
  kernels.route(routes, frame.ep.shard(frame.whole(buffers_.counts), frame.ep.rank()));
  if (!y) return;  // the backward pass recomputes each turn when it has that turn's rows

  const std::vector<ExpertTurn>& turns = turns_[frame.slot] = agree_on_turns(frame);
  const RoutedTensor routed_x = routed(frame, buffers_.routed_x, &Hosted::x);  // [T × k, hidden]
  const RoutedTensor routed_y = routed(frame, buffers_.routed_x, &Hosted::result);
  kernels.dispatch(normed, routes.places, {}, routed_x.own);
  run_in_turns(frame, turns, {routed_x}, {routed_y}, [&](size_t index) {
    const TurnTensors tensors{routed_x.hosted[index % 2], routed_y.hosted[index % 2]};
    kernels.for_each_batch(turns[index].groups,
                           [&](const ExpertBatch& batch) { experts_forward(frame, index, tensors, batch); });
  });

  // y = x + the weighted sum. As in a row-parallel Linear, the residual belongs in the sum over TP once.
  const Tensor partial = tp.room_for_sums(*y);
  const bool adds_residual = frame.tp.rank() == 0 && !tp.is_sequence_parallel();
  kernels.combine(routed_y.own, routes.places, routes.weights, adds_residual ? x : Tensor(), partial);
  tp.deliver(tp.sum(partial), *y);
  if (tp.is_sequence_parallel()) frame.kernels.add(x, 1, *y);
}

void Moe::experts_forward(const Frame& frame, size_t turn, const TurnTensors& tensors,
                          const ExpertBatch& batch) const {
  ExpertKernels& kernels = frame.device.expert_kernels();
  const Tensor up = up_of(frame, turn, batch);  // [rows, 2 × intermediate]
  const Tensor activated =
      frame.whole(buffers_.activated).row_range(batch.scratch_rows);  // [rows, intermediate]
  kernels.grouped_linear(tensors.x.row_range(batch.rows), frame[up_].value, batch.groups, up);
  frame.kernels.glu(Nonlinearity::kSilu, up, activated);
  kernels.grouped_linear(activated, frame[down_].value, batch.groups, tensors.result.row_range(batch.rows));
}

void Moe::recompute_cheap(const Frame& frame, Tensor x) {
  norm_.forward(frame, x, frame[buffers_.normed], frame[buffers_.norm_stats]);
}

// The forward pass from the bottom up. The routed rows are sent again, since saving them would take more
// memory than all else.
void Moe::backward(const Frame& frame, Tensor x, Tensor /*y*/, Tensor d_hidden) {
  ExpertKernels& kernels = frame.device.expert_kernels();
  const TpCollectives tp(frame);
  const Routes routes = routes_in(frame);
  const std::vector<ExpertTurn>& turns = turns_.at(frame.slot);
  const RoutedTensor routed_x = routed(frame, buffers_.routed_x, &Hosted::x);
  const RoutedTensor routed_dy = routed(frame, buffers_.routed_dy, &Hosted::dy);
  const RoutedTensor routed_dx = routed(frame, buffers_.routed_x, &Hosted::result);
  const RoutedTensor of_weights = routed(frame, buffers_.routed_weight_gradients, &Hosted::weight_gradients);

  kernels.dispatch(tp.gather(d_hidden), routes.places, routes.weights, routed_dy.own);
  const Tensor normed = tp.gather(frame[buffers_.normed]);
  kernels.dispatch(normed, routes.places, {}, routed_x.own);
  run_in_turns(frame, turns, {routed_x, routed_dy}, {routed_dx, of_weights}, [&](size_t index) {
    const size_t side = index % 2;
    const TurnTensors tensors{routed_x.hosted[side], routed_dx.hosted[side], routed_dy.hosted[side],
                              of_weights.hosted[side]};
    kernels.for_each_batch(turns[index].groups,
                           [&](const ExpertBatch& batch) { experts_backward(frame, index, tensors, batch); });
  });

  const Tensor d_logits = frame[buffers_.d_logits];
  const Tensor d_normed = frame[buffers_.d_normed];
  const Tensor partial = tp.room_for_sums(d_normed);
  kernels.route_backward(routes, of_weights.own, count_for_aux_loss(frame), d_logits);
  if (frame[router_].gradient)
    frame.kernels.linear_weight_gradient(d_logits, normed, frame[router_].gradient);
  frame.kernels.linear_input_gradient(d_logits, frame[router_].value, partial);
  kernels.combine(routed_dx.own, routes.places, {}, partial, partial);
  tp.deliver(tp.sum(partial), d_normed);
  norm_.add_backward(frame, x, frame[buffers_.norm_stats], d_normed, d_hidden);
}

void Moe::experts_backward(const Frame& frame, size_t turn, const TurnTensors& tensors,
                           const ExpertBatch& batch) const {
  ExpertKernels& kernels = frame.device.expert_kernels();
  const Tensor x = tensors.x.row_range(batch.rows);
  const Tensor dy = tensors.dy.row_range(batch.rows);
  const Tensor up = up_of(frame, turn, batch);
  const Tensor activated = frame.whole(buffers_.activated).row_range(batch.scratch_rows);
  const Tensor d_activated = frame.whole(buffers_.d_activated).row_range(batch.scratch_rows);
  const Tensor d_up = frame.whole(buffers_.d_up).row_range(batch.scratch_rows);
  const bool is_trained = static_cast<bool>(frame[up_].gradient);

  if (!saves_up(turn)) kernels.grouped_linear(x, frame[up_].value, batch.groups, up);
  frame.kernels.glu(Nonlinearity::kSilu, up, activated);
  if (is_trained) kernels.grouped_weight_gradient(dy, activated, batch.groups, frame[down_].gradient);
  kernels.grouped_input_gradient(dy, frame[down_].value, batch.groups, d_activated);
  kernels.dot_rows(activated, d_activated, tensors.weight_gradients.row_range(batch.rows));
  frame.kernels.glu_backward(Nonlinearity::kSilu, up, d_activated, d_up);
  if (is_trained) kernels.grouped_weight_gradient(d_up, x, batch.groups, frame[up_].gradient);
  kernels.grouped_input_gradient(d_up, frame[up_].value, batch.groups, tensors.result.row_range(batch.rows));
}

Routes Moe::routes_in(const Frame& frame) const {
  return {frame[buffers_.probabilities], frame[buffers_.choices], frame[buffers_.weights],
          frame[buffers_.places], spec_.renormalizes};
}

// The one place where the host waits for the device: it needs the sizes of the messages and of the matmuls.
std::vector<ExpertTurn> Moe::agree_on_turns(const Frame& frame) const {
  const Tensor on_device = frame.whole(buffers_.counts);
  frame.ep.all_gather(on_device, frame.device.compute_stream());
  std::vector<int32_t> counts(on_device.elements());
  frame.device.download(on_device, counts.data());
  std::vector<ExpertTurn> turns = plan_turns(counts, frame.ep.size(), frame.ep.rank(), capacity());

  if (frame.batch.routing) {
    int64_t extra_rows = -frame.batch.size * spec_.experts_per_token;
    for (const ExpertTurn& turn : turns) extra_rows += turn.hosted_rows();
    *frame.batch.routing->extra_work += static_cast<double>(extra_rows) * spec_.expert_weights();
  }
  return turns;
}

// Also adds this rank's tokens to the experts' loads. All TP ranks route alike, so only the first does
// either.
AuxLoss Moe::count_for_aux_loss(const Frame& frame) const {
  const RoutingInputs& inputs = frame.batch.routing.value();
  const int64_t sequences = inputs.sequence_starts.rows - 1;
  if (frame.tp.rank() > 0 || sequences == 0) return {};
  const Tensor counts = frame.whole(buffers_.sequence_counts).first_rows(sequences);
  const Tensor loads = frame.whole(frame.workspace.layout().expert_loads);
  frame.device.expert_kernels().count_choices(frame[buffers_.choices], inputs.sequence_starts, counts);
  frame.kernels.add_rows(counts, loads.row_range({spec_.sparse_index, spec_.sparse_index + 1}));
  frame.cp.all_reduce(counts, Reduction::kSum, frame.device.compute_stream());
  return {inputs.sequence_starts, counts, inputs.aux_factor, inputs.aux_loss_sum};
}

RoutedTensor Moe::routed(const Frame& frame, const Buffer& own, Buffer Hosted::*hosted) const {
  if (frame.ep.size() == 1) return {frame[own], {frame[own]}};
  return {frame[own], {frame.whole(buffers_.turns[0].*hosted), frame.whole(buffers_.turns[1].*hosted)}};
}

bool Moe::saves_up(size_t turn) const {
  return static_cast<int64_t>(turn) * capacity() < buffers_.saved_up.rows;
}

Tensor Moe::up_of(const Frame& frame, size_t turn, const ExpertBatch& batch) const {
  if (!saves_up(turn)) return frame.whole(buffers_.up).row_range(batch.scratch_rows);
  const int64_t first = static_cast<int64_t>(turn) * capacity();
  return frame.whole(buffers_.saved_up).row_range({first + batch.rows.begin, first + batch.rows.end});
}

}  // namespace tlcoord
