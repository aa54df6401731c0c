#include "worker/engine/infer/pass_runner.h"

#include "common/plan/program.h"
#include "proto/job.proto.h"
#include "proto/job/generate.proto.h"
#include "proto/model.proto.h"
#include "proto/plan.proto.h"

namespace tlcoord {
namespace {

InFlight in_flight_on(const v1::Plan& plan, int stage) {
  const Program program = programs_of(plan)[stage];
  return {program.slots, program.boundary_buffers};
}

}  // namespace

PassRunner::PassRunner(const v1::Job& job, const v1::Plan& plan, Device& device, Groups& groups,
                       const Parameters& parameters)
    : plan_(plan),
      device_(device),
      groups_(groups),
      stage_(groups[Axis::kPp].rank()),
      model_(plan, in_flight_on(plan, stage_), device, groups, parameters),
      sampling_{.vocabulary = plan.architecture().vocab_size(),
                .shards = plan.tp(),
                .temperature = static_cast<float>(job.generate().temperature()),
                .top_k = job.generate().top_k(),
                .top_p = static_cast<float>(job.generate().top_p())} {}

std::vector<int32_t> PassRunner::tick(const TokenPass& own, const TokenPass& incoming) {
  if (!own.tokens.empty()) compute(own);
  std::vector<Message> messages;
  if (const Tensor output = output_of(own)) messages.push_back({true, stage_ + 1, output});
  if (const Tensor input = input_of(incoming)) messages.push_back({false, stage_ - 1, input});
  if (!messages.empty()) groups_[Axis::kPp].exchange(std::move(messages), device_.compute_stream());

  const Tensor sampled = model_.workspace().at(model_.layout().decoding.sampled);
  groups_.world().all_gather(sampled, device_.compute_stream());
  std::vector<int32_t> by_rank(sampled.elements());
  device_.download(sampled, by_rank.data());
  const Mesh mesh = Mesh::of(plan_);
  const Coordinate last_stage = Coordinate().with(Axis::kPp, plan_.pp() - 1);
  std::vector<int32_t> by_replica;
  for (int replica = 0; replica < plan_.dp(); ++replica) {
    const auto first = by_rank.begin() + mesh.rank_at(last_stage.with(Axis::kDp, replica)) * sampled.cols;
    by_replica.insert(by_replica.end(), first, first + sampled.cols);
  }
  return by_replica;
}

void PassRunner::compute(const TokenPass& pass) {
  const DecodingBuffers& at = model_.layout().decoding;
  Frame frame = model_.frame(Mode::kDecoding, 0, std::ssize(pass.tokens));
  const int64_t to_sample = stage_ == plan_.pp() - 1 ? std::ssize(pass.last_rows) : 0;
  const Tensor own_sampled = groups_.world().shard(frame.whole(at.sampled), groups_.world().rank());
  const DecodingInputs decoding{.cached_sequences = int64_t{plan_.micro_batch_size()} * plan_.micro_batches(),
                                .sequences = frame[at.sequences],
                                .last_rows = frame.whole(at.last_rows).first_rows(to_sample),
                                .seeds = frame.whole(at.seeds).first_rows(to_sample),
                                .sampled = own_sampled.flat({0, to_sample}),
                                .sampling = sampling_};
  frame.batch.decoding = decoding;

  device_.upload(pass.tokens.data(), frame.batch.tokens);
  device_.upload(pass.positions.data(), frame.batch.positions);
  device_.upload(pass.sequences.data(), decoding.sequences);
  if (to_sample > 0) {
    device_.upload(pass.last_rows.data(), decoding.last_rows);
    device_.upload(pass.seeds.data(), decoding.seeds);
  }
  Decoder& decoder = model_.decoders().front();
  decoder.forward(frame, decoder.blocks(), input_of(pass), output_of(pass));
}

Tensor PassRunner::input_of(const TokenPass& pass) const {
  if (pass.tokens.empty() || stage_ == 0) return {};
  return model_.boundary(0, std::ssize(pass.tokens));
}

Tensor PassRunner::output_of(const TokenPass& pass) const {
  if (pass.tokens.empty() || stage_ == plan_.pp() - 1) return {};
  return model_.boundary(1, std::ssize(pass.tokens));
}

}  // namespace tlcoord
