#include "worker/engine/optim/gradient_sync.h"

#include "common/plan/settings.h"
#include "proto/job/communication.proto.h"

namespace tlcoord {
namespace {

// A row for each of `count` encodings.
Tensor rows_in(const Tensor& buffer, const Encoding& encoding, int64_t count) {
  return buffer.flat({0, count * encoding.bytes()}).reshaped(count, encoding.bytes());
}

Tensor row_of(const Tensor& rows, int64_t index) { return rows.row_range({index, index + 1}); }

Tensor matrix_at(const Tensor& arena, Range span, int64_t rows, int64_t cols) {
  return arena.flat({span.begin, span.begin + rows * cols}).reshaped(rows, cols);
}

}  // namespace

GradientSync::GradientSync(const v1::Plan& plan, Device& device, DataGroups groups, ModelState& state)
    : plan_(plan), device_(device), groups_(groups), state_(state) {
  if (mode_of(plan) != Mode::kTraining || groups.dense.dp.size() == 1) return;
  sizes_ = lay_out_sync(plan, state.layout());
  memory_ = device.allocate(sizes_.buffers * sizes_.buffer_bytes);
  buckets_ = cut_into_buckets(plan, state.layout());
  int64_t first = sizes_.residual_elements();
  for (const Bucket& bucket : buckets_) {
    const std::vector<Factors> factors = factors_of(plan, state.layout(), bucket);
    if (!factors.empty()) first_factors_[bucket.span.begin] = first -= factors.back().right.end;
  }
}

void GradientSync::start(const Bucket& bucket) {
  if (bucket.method == SumMethod::kDirect) return reduce(bucket, state_.gradients(bucket.span));
  if (bucket.method == SumMethod::kLowRank && !first_factors_.contains(bucket.span.begin)) return;
  advance();
  const Tensor buffers{memory_.get(), DType::kByte, sizes_.buffers, sizes_.buffer_bytes};
  const bool is_first_taken = !under_way_.empty() && under_way_.front().buffer.data == buffers.data;
  take_turn(under_way_.emplace_back(Sum{bucket, row_of(buffers, is_first_taken ? 1 : 0)}));
}

void GradientSync::finish() {
  while (!under_way_.empty()) advance();
  device_.compute_stream().wait_for(device_.communication_stream());
  if (shards_gradients(plan_)) sum_over_copies();
}

// One all-reduce for each run of segments of one kind, whose shards are stored next to each other.
void GradientSync::sum_over_copies() {
  const Tensor stored = state_.parameters().all_stored_gradients();
  const std::vector<Segment>& segments = state_.layout().segments;
  Range run;
  for (auto segment = segments.begin(); segment != segments.end(); ++segment) {
    const DataGroup& group = groups_[segment->kind];
    run.end += segment->span.size() / group.dp.size();
    if (segment + 1 != segments.end() && (segment + 1)->kind == segment->kind) continue;
    group.hsdp.all_reduce(stored.flat(run), Reduction::kSum, device_.compute_stream());
    run.begin = run.end;
  }
}

void GradientSync::share_weights() {
  if (!shards_optimizer(plan_) || shards_weights(plan_)) return;
  for (const Bucket& bucket : buckets_)
    group_of(bucket).all_gather(state_.weights(bucket.span), device_.compute_stream());
}

void GradientSync::advance() {
  if (under_way_.empty()) return;
  device_.compute_stream().wait_for(device_.communication_stream());
  for (Sum& sum : under_way_) {
    ++sum.turn;
    take_turn(sum);
  }
  std::erase_if(under_way_, [&](const Sum& sum) { return sum.turn == turns_of(plan_, sum.bucket.method); });
}

void GradientSync::take_turn(const Sum& sum) {
  if (sum.bucket.method == SumMethod::kLowRank) return low_rank(sum);
  if (sum.turn == 0 && sum.bucket.is_compressed) recall_errors(sum.bucket.span);
  if (sum.bucket.method == SumMethod::kHalved) return halved(sum);
  if (sum.bucket.method == SumMethod::kGathered) {
    gathered(sum);
  } else {
    scattered(sum);
  }
  if (sum.turn > 0 && sum.bucket.is_compressed) clear_padding(sum.bucket.span);
}

void GradientSync::halved(const Sum& sum) {
  const Tensor gradients = state_.gradients(sum.bucket.span);
  const Encoding encoding = encoding_of(plan_, sum.bucket, gradients.elements());
  const Tensor packed = rows_in(sum.buffer, encoding, 1);
  if (sum.turn == 1) return device_.codec_kernels().decode(packed, encoding, gradients);
  device_.codec_kernels().encode(gradients, encoding, packed);
  keep_errors(sum.bucket, sum.bucket.span);
  reduce(sum.bucket, {packed.data, DType::kBFloat16, 1, encoding.elements});
}

void GradientSync::gathered(const Sum& sum) {
  Communicator& dp = group_of(sum.bucket);
  const Tensor gradients = state_.gradients(sum.bucket.span);
  const Encoding encoding = encoding_of(plan_, sum.bucket, gradients.elements());
  const Tensor all = rows_in(sum.buffer, encoding, dp.size());
  if (sum.turn == 1) {
    for (int replica = 0; replica < dp.size(); ++replica)
      device_.codec_kernels().decode(row_of(all, replica), encoding, gradients);
    return;
  }
  device_.codec_kernels().encode(gradients, encoding, row_of(all, dp.rank()));
  keep_errors(sum.bucket, sum.bucket.span);
  dp.all_gather(all, after_kernels());
}

void GradientSync::scattered(const Sum& sum) {
  Communicator& dp = group_of(sum.bucket);
  const int count = dp.size();
  const Range own = part_of(sum.bucket.span, count, dp.rank());
  const Encoding encoding = encoding_of(plan_, sum.bucket, own.size());
  const Tensor outbox = rows_in(sum.buffer, encoding, 2 * count).first_rows(count);
  const Tensor inbox = rows_in(sum.buffer, encoding, 2 * count).row_range({count, 2 * count});
  const auto part = [&](int replica) { return state_.gradients(part_of(sum.bucket.span, count, replica)); };
  if (sum.turn == 0) {
    std::vector<Message> messages;
    for (int replica = 0; replica < count; ++replica) {
      device_.codec_kernels().encode(part(replica), encoding,
                                     row_of(replica == dp.rank() ? inbox : outbox, replica));
      if (replica == dp.rank()) continue;
      messages.push_back({true, replica, row_of(outbox, replica)});
      messages.push_back({false, replica, row_of(inbox, replica)});
    }
    keep_errors(sum.bucket, sum.bucket.span);
    bytes_counted_again_ += bytes_in(messages) - inbox.bytes();
    return dp.exchange(std::move(messages), after_kernels());
  }
  for (int replica = 0; replica < count; ++replica)
    device_.codec_kernels().decode(row_of(inbox, replica), encoding,
                                   part(sum.turn == 1 ? dp.rank() : replica));
  if (sum.turn == turns_of(plan_, SumMethod::kScattered)) return;
  // The error of this second encoding is fed back only by the replica that owns the shard.
  device_.codec_kernels().encode(part(dp.rank()), encoding, row_of(inbox, dp.rank()));
  recall_errors(own);
  keep_errors(sum.bucket, own);
  bytes_counted_again_ += encoding.bytes();
  dp.all_gather(inbox, after_kernels());
}

// One step of subspace iteration, from the last step's right factor: Vogels, Karimireddy and Jaggi, 2019.
void GradientSync::low_rank(const Sum& sum) {
  Communicator& dp = group_of(sum.bucket);
  const std::vector<Factors> all = factors_of(plan_, state_.layout(), sum.bucket);
  const Tensor floats{sum.buffer.data, DType::kFloat32, 1, sum.buffer.bytes() / size_of(DType::kFloat32)};
  const int64_t first = first_factors_.at(sum.bucket.span.begin);
  const std::array sides = {floats.flat({0, all.back().left.end}),
                            state_.residuals({first, first + all.back().right.end})};
  const bool gathers = plan_.communication().sync() == v1::SYNC_ALL_GATHER;
  const auto copies_of = [&](const Tensor& side) {
    return matrix_at(floats, {sides[0].cols}, dp.size(), side.cols);
  };
  if (sum.turn == 0) device_.clear(sides[0]);
  if (sum.turn > 0 && gathers) {
    const Tensor side = sides[sum.turn - 1];
    device_.clear(side);
    for (int replica = 0; replica < dp.size(); ++replica)
      device_.model_kernels().add(row_of(copies_of(side), replica), 1, side);
  }
  for (const Factors& factors : all) {
    const Tensor matrix = state_.gradient(*factors.shard);
    const Tensor left = matrix_at(sides[0], factors.left, factors.rank, matrix.rows);
    const Tensor right = matrix_at(sides[1], factors.right, factors.rank, matrix.cols);
    const auto negate_right = [&] { device_.model_kernels().add(right, -2, right); };
    if (sum.turn == 0) {
      recall_errors(factors.shard->span());
      device_.codec_kernels().orthonormalize_rows(right);
      device_.model_kernels().linear(right, matrix, {}, {}, left);
    } else if (sum.turn == 1) {
      device_.codec_kernels().orthonormalize_rows(left);
      device_.model_kernels().linear_input_gradient(left, matrix, right);
      negate_right();
      device_.model_kernels().linear_weight_gradient(left, right, matrix);
      negate_right();
      keep_errors(sum.bucket, factors.shard->span());
    } else {
      device_.model_kernels().linear_weight_gradient(left, right, matrix);
    }
  }
  if (sum.turn == turns_of(plan_, SumMethod::kLowRank)) return;
  const Tensor side = sides[sum.turn];
  if (!gathers) return dp.all_reduce(side, Reduction::kSum, after_kernels());
  device_.copy(side, row_of(copies_of(side), dp.rank()));
  dp.all_gather(copies_of(side), after_kernels());
}

Stream& GradientSync::after_kernels() {
  device_.communication_stream().wait_for(device_.compute_stream());
  return device_.communication_stream();
}

void GradientSync::reduce(const Bucket& bucket, Tensor tensor) {
  const auto& [dp, hsdp] = groups_[bucket.kind];
  if (shards_optimizer(plan_)) {
    dp.reduce_scatter(tensor, Reduction::kSum, after_kernels());
    hsdp.all_reduce(dp.shard(tensor, dp.rank()), Reduction::kSum, device_.communication_stream());
  } else {
    dp.all_reduce(tensor, Reduction::kSum, after_kernels());
  }
}

void GradientSync::recall_errors(Range span) {
  if (keeps_errors(plan_)) device_.model_kernels().add(state_.residuals(span), 1, state_.gradients(span));
}

// After encoding, the gradients hold the compression error. This saves it for error feedback, and clears them
// so that the decoded sum can be added.
void GradientSync::keep_errors(const Bucket& bucket, Range span) {
  if (keeps_errors(plan_) && bucket.is_compressed)
    device_.copy(state_.gradients(span), state_.residuals(span));
  device_.clear(state_.gradients(span));
}

// 1-bit quantisation turns zero padding into ±scale, so clear it again.
void GradientSync::clear_padding(Range span) {
  int64_t covered = span.begin;
  for (const ParameterShard& shard : state_.layout().shards_in(span)) {
    if (shard.offset > covered) device_.clear(state_.gradients({covered, shard.offset}));
    covered = shard.span().end;
  }
  if (covered < span.end) device_.clear(state_.gradients({covered, span.end}));
}

}  // namespace tlcoord
