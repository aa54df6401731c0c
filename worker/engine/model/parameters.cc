#include "worker/engine/model/parameters.h"

#include <cmath>
#include <numbers>

#include "common/base/hash.h"
#include "common/base/parallel.h"
#include "common/plan/settings.h"

namespace tlcoord {
namespace {

constexpr int kMostLoadingThreads = 8;  // enough to fill a PCIe 5 link

// The run of the arena from the first element of `part` to its last.
Range span_of(const Box& part, const OwnedBox& whole) {
  const auto offset_of = [&](int64_t row, int64_t col) {
    return whole.offset + (row - whole.box.rows.begin) * whole.box.cols.size() + col - whole.box.cols.begin;
  };
  return {offset_of(part.rows.begin, part.cols.begin), offset_of(part.rows.end - 1, part.cols.end)};
}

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

// One thread's writes to the state.
class Parameters::Loader {
 public:
  explicit Loader(Parameters& state) : state_(state), uploader_(state.device_.make_uploader()) {}

  void write(Role role, int64_t offset, std::span<const float> values) {
    const Range span{offset, offset + std::ssize(values)};
    if (role == Role::kResidual) return uploader_->upload(values.data(), state_.residuals(span));
    if (state_.optimizer_ && state_.optimizer_->keeps(role))
      state_.optimizer_->write(role, span, values.data(), *uploader_);
    if (role != Role::kWeight) return;
    if (state_.weights_.dtype == DType::kFloat32)
      return uploader_->upload(values.data(), state_.weights(span));
    rounded_.resize(values.size());
    BFloat16* rounded = rounded_.data();
#pragma omp simd
    for (size_t i = 0; i < values.size(); ++i) rounded[i] = BFloat16(values[i]);
    uploader_->upload(rounded, state_.weights(span));
  }

  void finish() { uploader_->finish(); }

 private:
  Parameters& state_;
  std::unique_ptr<Uploader> uploader_;
  std::vector<BFloat16> rounded_;
};

void Parameters::load(Role role, const TensorSource& source) {
  device_.compute_stream().synchronize();  // which may still be zeroing the arenas
  Loader loader(*this);
  std::vector<float> values;
  for (const Piece& piece : layout_.pieces) {
    values.resize(piece.box.elements());
    source(piece.tensor, piece.box, values.data());
    loader.write(role, piece.offset, values);
  }
  loader.finish();
}

void Parameters::load(const ShardSet& shards, bool with_residuals, int threads) {
  std::vector<std::pair<Role, OwnedBox>> boxes;
  for (const Piece& piece : layout_.pieces) {
    for (const Role role : kRoles)
      boxes.emplace_back(role, OwnedBox{piece.tensor.name, piece.box, piece.offset});
  }
  for (const OwnedBox& part : ownership_.residuals) {
    if (with_residuals) boxes.emplace_back(Role::kResidual, part);
  }
  // The largest first, so that the threads end together.
  std::ranges::stable_sort(boxes, std::greater(),
                           [](const auto& each) { return each.second.box.elements(); });

  if (residuals_) device_.clear(residuals_);
  device_.compute_stream().synchronize();
  std::vector<Loader> loaders;
  while (std::ssize(loaders) < std::min(threads, kMostLoadingThreads)) loaders.emplace_back(*this);
  const auto load_box = [&](int64_t index, int thread) {
    const Role role = boxes[index].first;
    const OwnedBox& own = boxes[index].second;
    // Other replicas' moments need not be fetched.
    const auto is_wanted = [&](const Box& part) {
      return role == Role::kWeight || role == Role::kResidual || !own_parts(span_of(part, own)).empty();
    };
    const auto write = [&](int64_t first, std::span<const float> values) {
      loaders[thread].write(role, own.offset + first, values);
    };
    shards.read(own.name, role, own.box, write, is_wanted);
  };
  std::exception_ptr error;
  try {
    for_each_in_parallel(std::ssize(boxes), static_cast<int>(loaders.size()), load_box);
  } catch (const Error&) {
    error = std::current_exception();
  }
  // Also after an error: no copy may land on top of what is loaded instead.
  for (Loader& loader : loaders) loader.finish();
  if (error) std::rethrow_exception(error);
}

void Parameters::clear() {
  for (const Role role : kRoles)
    load(role, [](const LogicalTensor&, const Box& box, float* out) { std::fill_n(out, box.elements(), 0); });
  if (residuals_) device_.clear(residuals_);
}

void Parameters::read(const std::vector<StateCopy>& copies) const {
  std::vector<Download> downloads;
  for (const auto& [role, span, to] : copies) {
    if (role == Role::kResidual) {
      downloads.push_back({residuals(span), to});
    } else if (optimizer_->keeps(role)) {
      optimizer_->read(role, span, to, downloads);
    } else {
      downloads.push_back({weights(span), to});
    }
  }
  device_.download_aside(downloads);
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
