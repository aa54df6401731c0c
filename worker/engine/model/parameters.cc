#include "worker/engine/model/parameters.h"

#include <cmath>
#include <numbers>

#include "common/base/hash.h"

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

Parameters::Parameters(Device& device, ParameterLayout layout, DType working)
    : device_(device), layout_(std::move(layout)) {
  const int64_t fp32_bytes = 4 * layout_.elements * size_of(DType::kFloat32);
  const bool has_copy = working != DType::kFloat32;
  memory_ = device.allocate(fp32_bytes + (has_copy ? layout_.elements * size_of(working) : 0));
  const Tensor arenas{memory_.get(), DType::kFloat32, 4, layout_.elements};
  for (int i = 0; i < 3; ++i) states_[i] = arenas.row_range({i, i + 1});
  gradients_ = arenas.row_range({3, 4});
  if (has_copy) working_copy_ = {memory_.get() + fp32_bytes, working, 1, layout_.elements};
}

AdamWState Parameters::run(Range span) const {
  const auto of = [&](Role role) { return states_[static_cast<size_t>(role)].flat(span); };
  return {of(Role::kWeight), gradients(span), of(Role::kFirstMoment), of(Role::kSecondMoment),
          working_copy_ ? working_copy_.flat(span) : Tensor()};
}

Tensor Parameters::state(const Piece& piece, Role role) const {
  return view(states_[static_cast<size_t>(role)], piece);
}

Tensor Parameters::gradient(const Piece& piece) const { return view(gradients_, piece); }

Weight Parameters::weight(std::string_view name) const {
  const Piece& first = layout_.piece(name);
  Range span{first.offset, first.offset + first.reserved};
  for (const Piece* at = &first; at != &layout_.pieces.back() && (at + 1)->tensor.joins_previous; ++at)
    span.end += (at + 1)->reserved;
  const int64_t cols = first.tensor.is_matrix ? first.box.cols.size() : span.size();
  const AdamWState all = run(span);
  return {(all.working_copy ? all.working_copy : all.weight).reshaped(span.size() / cols, cols),
          all.gradient.reshaped(span.size() / cols, cols)};
}

void Parameters::load(Role role, const TensorSource& source) {
  std::vector<float> staging;
  for (const Piece& piece : layout_.pieces) {
    staging.resize(piece.box.elements());
    source(piece.tensor, piece.box, staging.data());
    device_.upload(staging.data(), state(piece, role));
  }
  if (role == Role::kWeight && working_copy_) device_.copy(states_[static_cast<size_t>(role)], working_copy_);
}

void Parameters::load(const ShardSet& shards) {
  for (const Role role : kRoles)
    load(role, [&](const LogicalTensor& tensor, const Box& box, float* out) {
      shards.read(tensor, role, box, out);
    });
}

PieceSource Parameters::reader() const {
  return [this](const Piece& piece, Role role, Range elements, float* out) {
    device_.download_aside(state(piece, role).flat(elements), out);
  };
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
