#include "common/model/activation_arena.h"

#include "common/base/arithmetic.h"
#include "common/base/error.h"

namespace tlcoord {
namespace {

constexpr int64_t kAlignmentBytes = 256;
constexpr int64_t kMaxBytes = int64_t{1} << 53;

Buffer append(int64_t& end, int64_t rows, int64_t cols, DType dtype) {
  const Buffer buffer{end, dtype, rows, cols};
  end = checked_bytes(1, end + round_up(checked_bytes(rows, cols * size_of(dtype)), kAlignmentBytes));
  return buffer;
}

}  // namespace

int64_t checked_bytes(int64_t a, int64_t b) {
  int64_t bytes = 0;
  if (__builtin_mul_overflow(a, b, &bytes) || bytes > kMaxBytes)
    throw JobError("train.micro_batch_size",
                   "the activations would take petabytes; use a smaller model or micro-batch");
  return bytes;
}

bool ActivationArena::keeps(Retention retention) const {
  if (retention == Retention::kAlways) return true;
  if (retention == Retention::kNever || shape_.mode != Mode::kTraining) return false;
  switch (shape_.checkpointing) {
    case Checkpointing::kNone: return true;
    case Checkpointing::kSelective: return retention != Retention::kCheap;
    case Checkpointing::kFull: return retention == Retention::kLayerInput;
    case Checkpointing::kOffload: break;
  }
  return false;
}

Buffer ActivationArena::saved(std::string_view name, Retention retention, int64_t rows, int64_t cols,
                              DType dtype) {
  if (!keeps(retention)) return temporary(name, rows, cols, dtype);
  Buffer buffer = append(slot_end_, rows, cols, dtype);
  buffer.is_in_slot = true;
  slot_bytes_ = std::max(slot_bytes_, slot_end_);
  return buffer;
}

void ActivationArena::skip_in_slot(int64_t bytes) {
  slot_end_ = checked_bytes(1, slot_end_ + bytes);
  slot_bytes_ = std::max(slot_bytes_, slot_end_);
}

Buffer ActivationArena::temporary(std::string_view name, int64_t rows, int64_t cols, DType dtype) {
  for (const auto& [known_name, buffer] : shared_) {
    if (buffer.cols == cols && buffer.rows == rows && buffer.dtype == dtype && known_name == name)
      return buffer;
  }
  return shared_.emplace_back(name, permanent(rows, cols, dtype)).second;
}

Buffer ActivationArena::permanent(int64_t rows, int64_t cols, DType dtype) {
  return append(shared_bytes_, rows, cols, dtype);
}

int64_t ActivationArena::total_bytes(int slots) const {
  return shared_bytes_ + checked_bytes(slots, slot_bytes_);
}

}  // namespace tlcoord
