#include "worker/engine/optim/model_state.h"

#include "common/base/parallel.h"
#include "common/plan/settings.h"
#include "common/weights/tensor_source.h"

namespace tlcoord {
namespace {

constexpr int kMostLoadingThreads = 8;  // enough to fill a PCIe 5 link
// Each transfer is a sign of life, and has communication.timeout to finish.
constexpr int64_t kBytesInATransfer = 64 << 20;

// The run of the arena from the first element of `part` to its last.
Range span_of(const Box& part, const OwnedBox& whole) {
  const auto offset_of = [&](int64_t row, int64_t col) {
    return whole.offset + (row - whole.box.rows.begin) * whole.box.cols.size() + col - whole.box.cols.begin;
  };
  return {offset_of(part.rows.begin, part.cols.begin), offset_of(part.rows.end - 1, part.cols.end)};
}

}  // namespace

ModelState::ModelState(Device& device, const v1::Plan& plan, int rank)
    : device_(device),
      allocated_before_(device.allocated_bytes()),
      parameters_(device, plan, Mesh::of(plan).coordinate_of(rank)),
      has_whole_gradients_(!shards_gradients(plan)) {
  if (mode_of(plan) != Mode::kTraining) return;
  const Coordinate at = Mesh::of(plan).coordinate_of(rank);
  ownership_ = ownership_of(plan, layout(), at);
  const int64_t residual_elements = lay_out_sync(plan, layout()).residual_elements();
  residual_memory_ = device.allocate(residual_elements * kFloatBytes);
  residuals_ = {residual_memory_.get(), DType::kFloat32, 1, residual_elements};
  optimizer_.emplace(device, plan, layout(), at);
  device_bytes_ = device.allocated_bytes() - allocated_before_;
}

void ModelState::reassign(const v1::Plan& plan, int rank) {
  TL_ASSERT(!residuals_);
  const Coordinate at = Mesh::of(plan).coordinate_of(rank);
  parameters_.reassign(device_, plan, at);
  ownership_ = ownership_of(plan, layout(), at);
  device_.count_kept_bytes(device_bytes_);
}

void ModelState::send_to(const std::vector<int>& receivers, Communicator& world) {
  transfer(true, receivers, world);
}

void ModelState::receive_from(int source, Communicator& world) {
  transfer(false, {source}, world);
  has_frozen_weights_ = true;
}

void ModelState::transfer(bool is_send, const std::vector<int>& peers, Communicator& world) {
  const auto move = [&](const Tensor& tensor) {
    const Tensor bytes{tensor.data, DType::kByte, 1, tensor.bytes()};
    for (int64_t index = 0; index < ceil_div(bytes.cols, kBytesInATransfer); ++index) {
      std::vector<Message> messages;
      for (const int peer : peers)
        messages.push_back({is_send, peer, bytes.flat(chunk(bytes.cols, kBytesInATransfer, index))});
      world.exchange(std::move(messages), device_.compute_stream());
    }
  };
  move(parameters_.all_stored_frozen_bytes());
  move(parameters_.all_stored_weights());
  optimizer_->visit(
      [&](Range /*span*/, const OptimizerState::Tensors& state) { std::ranges::for_each(state, move); });
  device_.compute_stream().synchronize();
}

Tensor ModelState::gradient(const ParameterShard& shard) const {
  return gradients(shard.span()).reshaped(shard.box.rows.size(), shard.box.cols.size());
}

void ModelState::update(AdamWStep step) {
  const double decay = step.weight_decay;
  const bool has_copy = optimizer_->keeps(Role::kWeight);
  optimizer_->visit([&](Range span, const OptimizerState::Tensors& state) {
    for (const auto& [run, decays] :
         layout().runs_in(span, [](const ParameterShard& shard) { return shard.spec.is_matrix; })) {
      const auto of = [&, own = Range{run.begin - span.begin, run.end - span.begin}](Role role) {
        return state[static_cast<size_t>(role)].flat(own);
      };
      step.weight_decay = decays ? decay : 0;
      device_.optimizer_kernels().adamw(
          {has_copy ? of(Role::kWeight) : weights(run), gradients(run), of(Role::kFirstMoment),
           of(Role::kSecondMoment), has_copy ? weights(run) : Tensor()},
          step);
    }
  });
  if (!has_whole_gradients_) return;
  // The kernel has cleared those that it read.
  int64_t cleared = 0;
  for (const Range run : optimizer_->stored().runs()) {
    if (run.begin > cleared) device_.clear(gradients({cleared, run.begin}));
    cleared = run.end;
  }
  if (cleared < layout().elements) device_.clear(gradients({cleared, layout().elements}));
}

// One thread's writes to the state.
class ModelState::Loader {
 public:
  explicit Loader(ModelState& state) : state_(state), uploader_(state.device_.make_uploader()) {}

  void write(Role role, int64_t offset, std::span<const float> values) {
    const Range span{offset, offset + std::ssize(values)};
    if (role == Role::kResidual) return uploader_->upload(values.data(), state_.residuals(span));
    if (state_.optimizer_ && state_.optimizer_->keeps(role))
      state_.optimizer_->write(role, span, values.data(), *uploader_);
    if (role != Role::kWeight) return;
    for (const Range part : state_.parameters_.stored_weights().parts_of(span))
      upload(values.subspan(part.begin - offset, part.size()), state_.weights(part));
  }

  void upload(std::span<const float> values, Tensor to) {
    if (to.dtype == DType::kFloat32) return uploader_->upload(values.data(), to);
    rounded_.resize(to.bytes());
    narrow(values, to.dtype, rounded_.data());
    uploader_->upload(rounded_.data(), to);
  }

  void finish() { uploader_->finish(); }

 private:
  ModelState& state_;
  std::unique_ptr<Uploader> uploader_;
  std::string rounded_;
};

void ModelState::load_frozen(const TensorSource& source) {
  if (has_frozen_weights_) return;
  device_.compute_stream().synchronize();  // which may still be zeroing the arena
  Loader loader(*this);
  std::vector<float> values;
  for (const FrozenShard& shard : layout().frozen) {
    const int64_t size = size_of(shard.dtype);
    int64_t offset = shard.offset_bytes;
    for (const Box& band : bands_of(shard.box)) {
      const Range bytes{offset, offset + band.elements() * size};
      offset = bytes.end;
      const std::vector<Range> parts = parameters_.stored_frozen_bytes().parts_of(bytes);
      if (parts.empty()) continue;
      values.resize(band.elements());
      source(shard.spec, band, values.data());
      for (const Range part : parts) {
        const auto own = std::span(values).subspan((part.begin - bytes.begin) / size, part.size() / size);
        loader.upload(own, {parameters_.frozen_bytes(part).data, shard.dtype, 1, std::ssize(own)});
      }
    }
  }
  loader.finish();
  has_frozen_weights_ = true;
}

// What of `span` this rank holds in that role.
std::vector<Range> ModelState::held_parts(Role role, Range span) const {
  return role == Role::kWeight ? parameters_.stored_weights().parts_of(span) : own_parts(span);
}

void ModelState::load(Role role, const TensorSource& source) {
  device_.compute_stream().synchronize();  // which may still be zeroing the arenas
  Loader loader(*this);
  std::vector<float> values;
  for (const ParameterShard& shard : layout().shards) {
    const std::vector<Range> parts = held_parts(role, shard.span());
    if (parts.empty()) continue;
    const int64_t cols = shard.box.cols.size();
    const Range rows{(parts.front().begin - shard.offset) / cols,
                     ceil_div(parts.back().end - shard.offset, cols)};
    values.resize(rows.size() * cols);
    source(shard.spec, {{shard.box.rows.begin + rows.begin, shard.box.rows.begin + rows.end}, shard.box.cols},
           values.data());
    loader.write(role, shard.offset + rows.begin * cols, values);
  }
  loader.finish();
}

void ModelState::load(const ShardSet& shards, bool with_residuals, int threads) {
  std::vector<std::pair<Role, OwnedBox>> boxes;
  for (const ParameterShard& shard : layout().shards) {
    for (const Role role : kRoles)
      boxes.emplace_back(role, OwnedBox{shard.spec.name, shard.box, shard.offset});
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
    // Other ranks' shards need not be fetched.
    const auto is_wanted = [&](const Box& part) {
      return role == Role::kResidual || !held_parts(role, span_of(part, own)).empty();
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

void ModelState::clear() {
  for (const Role role : kRoles)
    load(role, [](const ParameterSpec&, const Box& box, float* out) { std::fill_n(out, box.elements(), 0); });
  if (residuals_) device_.clear(residuals_);
}

void ModelState::read(const std::vector<StateCopy>& copies) const {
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

}  // namespace tlcoord
