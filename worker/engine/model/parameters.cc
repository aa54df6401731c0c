#include "worker/engine/model/parameters.h"

#include <cmath>
#include <numbers>

#include "common/base/hash.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

Tensor view(const Tensor& arena, const Piece& piece) {
  return arena.flat(piece.span()).reshaped(piece.box.rows.size(), piece.box.cols.size());
}

// Box and Muller's transform of two 24-bit halves of one random word.
float standard_normal(uint64_t key, uint64_t index) {
  const uint64_t bits = scramble(key + scramble(index));
  const float radial = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
  const float angular = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radial)) * std::cos(2 * std::numbers::pi_v<float> * angular);
}

}  // namespace

Parameters::Parameters(Device& device, const v1::Plan& plan, int rank) : device_(device) {
  const Coordinate at = Mesh::of(plan).coordinate_of(rank);
  const auto arena = [&](DType dtype, int64_t elements) {
    return Tensor{memory_.emplace_back(device.allocate(elements * size_of(dtype))).get(), dtype, 1, elements};
  };
  layout_ = lay_out_parameters(plan, at);
  weights_ = arena(working_dtype(plan), layout_.elements);
  if (plan.task() != v1::TASK_TRAIN) return;
  ownership_ = ownership_of(plan, layout_, at);
  gradients_ = arena(DType::kFloat32, layout_.elements);
  residuals_ = arena(DType::kFloat32, lay_out_sync(plan, layout_).residual_elements());
  optimizer_.emplace(device, plan, layout_, at.dp);
}

Tensor Parameters::gradient(const Piece& piece) const { return view(gradients_, piece); }

Weight Parameters::weight(std::string_view name) const {
  if (layout_.find(name) == nullptr) return {};
  const Piece& first = layout_.piece(name);
  Range span{first.offset, first.offset + first.reserved};
  for (const Piece* at = &first; at != &layout_.pieces.back() && (at + 1)->tensor.joins_previous; ++at)
    span.end += (at + 1)->reserved;
  const int64_t cols = first.tensor.is_matrix ? first.box.cols.size() : span.size();
  const auto in = [&](const Tensor& arena) {
    return arena ? arena.flat(span).reshaped(span.size() / cols, cols) : Tensor();
  };
  return {in(weights_), in(gradients_)};
}

void Parameters::update(AdamWStep step) {
  const double decay = step.weight_decay;
  const bool has_copy = optimizer_->keeps(Role::kWeight);
  optimizer_->visit([&](Range span, const OptimizerState::Tensors& state) {
    for (const auto& [run, decays] :
         layout_.runs_in(span, [](const Piece& piece) { return piece.tensor.is_matrix; })) {
      const auto of = [&, own = Range{run.begin - span.begin, run.end - span.begin}](Role role) {
        return state[static_cast<size_t>(role)].flat(own);
      };
      step.weight_decay = decays ? decay : 0;
      device_.adamw({has_copy ? of(Role::kWeight) : weights(run), gradients(run), of(Role::kFirstMoment),
                     of(Role::kSecondMoment), has_copy ? weights(run) : Tensor()},
                    step);
    }
  });
  int64_t cleared = 0;
  for (const Range run : optimizer_->runs()) {
    if (run.begin > cleared) device_.clear(gradients({cleared, run.begin}));
    cleared = run.end;
  }
  if (cleared < layout_.elements) device_.clear(gradients({cleared, layout_.elements}));
}

void Parameters::load(Role role, const TensorSource& source) {
  std::vector<float> staging;
  for (const Piece& piece : layout_.pieces) {
    staging.resize(piece.box.elements());
    source(piece.tensor, piece.box, staging.data());
    if (optimizer_ && optimizer_->keeps(role)) optimizer_->write(role, piece.span(), staging.data());
    if (role != Role::kWeight) continue;
    weights_.dtype == DType::kFloat32
        ? device_.upload(staging.data(), weights(piece.span()))
        : device_.upload(std::vector<BFloat16>(staging.begin(), staging.end()).data(), weights(piece.span()));
  }
}

void Parameters::load(const ShardSet& shards, bool with_residuals) {
  for (const Role role : kRoles) {
    const Piece* piece = layout_.pieces.data();
    load(role, [&](const LogicalTensor& tensor, const Box& box, float* out) {
      const auto offset_of = [&](int64_t row, int64_t col) {
        return piece->offset + (row - box.rows.begin) * box.cols.size() + col - box.cols.begin;
      };
      // Other replicas' moments need not be fetched.
      shards.read(tensor.name, role, box, out, [&](const Box& part) {
        return role == Role::kWeight || !own_parts({offset_of(part.rows.begin, part.cols.begin),
                                                    offset_of(part.rows.end - 1, part.cols.end)})
                                             .empty();
      });
      ++piece;
    });
  }
  std::vector<float> staging;
  for (const OwnedBox& part : ownership_.residuals) {
    staging.assign(part.box.elements(), 0);
    if (with_residuals) shards.read(part.name, Role::kResidual, part.box, staging.data());
    device_.upload(staging.data(), residuals(part.span()));
  }
}

void Parameters::clear() {
  for (const Role role : kRoles)
    load(role, [](const LogicalTensor&, const Box& box, float* out) { std::fill_n(out, box.elements(), 0); });
  if (residuals_) device_.clear(residuals_);
}

ArenaSource Parameters::reader() const {
  return [this](Role role, Range span, float* out) {
    if (role == Role::kResidual) return device_.download_aside(residuals(span), out);
    optimizer_->keeps(role) ? optimizer_->read(role, span, out) : device_.download_aside(weights(span), out);
  };
}

TensorSource initial_weights(const PretrainedWeights* pretrained, int64_t seed) {
  if (pretrained == nullptr) return random_weights(seed);
  return std::bind_front(&PretrainedWeights::read, pretrained);
}

TensorSource random_weights(int64_t seed) {
  return [seed](const LogicalTensor& tensor, const Box& box, float* out) {
    const uint64_t key = checksum(tensor.name, seed);
    const auto mean = static_cast<float>(tensor.initial_mean);
    const auto deviation = static_cast<float>(tensor.initial_deviation);
#pragma omp parallel for schedule(static)
    for (int64_t row = box.rows.begin; row < box.rows.end; ++row) {
      float* to = out + (row - box.rows.begin) * box.cols.size();
      for (int64_t col = box.cols.begin; col < box.cols.end; ++col)
        *to++ = mean + deviation * standard_normal(key, row * tensor.cols + col);
    }
  };
}

}  // namespace tlcoord
