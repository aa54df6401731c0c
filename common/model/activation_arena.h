#pragma once

#include <string_view>
#include <vector>

#include "common/base/dtype.h"
#include "common/model/mode.h"

namespace tlcoord {

// A dense matrix at a fixed place in the activation arena. One that the model or the task does not use has no
// rows.
struct Buffer {
  int64_t offset_bytes = 0;  // from the start of the arena, or of a slot
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  bool is_in_slot = false;  // else all micro-batches and layers use it in turn
};

// A sequence's capacity in the KV cache is a multiple of this many tokens.
inline constexpr int64_t kCacheBlock = 16;

// The largest pass that a rank must have buffers for.
struct PassShape {
  Mode mode = Mode::kTraining;
  Checkpointing checkpointing = Checkpointing::kNone;
  DType dtype = DType::kFloat32;
  int tp = 1;
  int cp = 1;
  int ep = 1;
  bool is_sequence_parallel = false;
  int64_t tokens = 0;          // one CP rank's part of a micro-batch
  int64_t logits_at_once = 0;  // the most that the head should hold
  // When decoding.
  int64_t sequences = 0;      // of one pass
  int64_t cached_tokens = 0;  // of all sequences under way

  // The rows of the hidden states between blocks, which sequence parallelism divides over TP.
  int64_t hidden_rows() const { return is_sequence_parallel ? tokens / tp : tokens; }
};

// Why the backward pass needs a buffer saved, which decides whether activation checkpointing saves it.
enum class Retention {
  kNever,       // the backward pass does not read it
  kCheap,       // the output of a norm or an activation function
  kCostly,      // it takes a matmul to recompute
  kLayerInput,  // it cannot be recomputed, but it can be offloaded
  kAlways,
};

// Hands out the buffers that blocks ask for, and counts their bytes. The planner and the engine make the same
// calls, so the planned bytes are the allocated bytes.
//
// The arena is one shared area and then some equal slots. A slot holds what one micro-batch in flight saves
// for its backward pass. Everything else lies in the shared area, where requests with the same name and shape
// get the same buffer. So with activation checkpointing, layers share one set of buffers, and the backward
// pass recomputes each layer's activations into them.
//
// Unless rows are given, a buffer has one for each token. Unless a type is given, it is in the working
// precision.
class ActivationArena {
 public:
  explicit ActivationArena(const PassShape& shape) : shape_(shape) {}

  const PassShape& shape() const { return shape_; }
  // Whether `saved` really saves such a buffer.
  bool keeps(Retention retention) const;

  // Saved from the forward pass to the backward pass, unless checkpointing recomputes it.
  Buffer saved(std::string_view name, Retention retention, int64_t cols) {
    return saved(name, retention, shape_.tokens, cols, shape_.dtype);
  }
  Buffer saved(std::string_view name, Retention retention, int64_t rows, int64_t cols, DType dtype);
  // The same with the rows of the hidden states.
  Buffer saved_hidden(std::string_view name, Retention retention, int64_t cols) {
    return saved(name, retention, shape_.hidden_rows(), cols, shape_.dtype);
  }
  Buffer saved_norm_stats(std::string_view name, Retention retention) {
    return saved(name, retention, shape_.hidden_rows(), 2, DType::kFloat32);
  }
  // Used within one pass through one block.
  Buffer temporary(std::string_view name, int64_t cols) {
    return temporary(name, shape_.tokens, cols, shape_.dtype);
  }
  Buffer temporary(std::string_view name, int64_t rows, int64_t cols, DType dtype);
  // A temporary that only training needs.
  Buffer gradient(std::string_view name, int64_t cols) { return gradient(name, shape_.tokens, cols); }
  Buffer gradient(std::string_view name, int64_t rows, int64_t cols) {
    return shape_.mode == Mode::kTraining ? temporary(name, rows, cols, shape_.dtype) : Buffer();
  }
  // Shared with nothing, and kept for the rank's life.
  Buffer permanent(int64_t rows, int64_t cols, DType dtype);

  // A slot holds one model chunk at a time. So each chunk's buffers begin at the same offset, after the
  // `bytes` that all chunks have in common.
  void rewind_slot(int64_t bytes) { slot_end_ = bytes; }
  int64_t slot_end() const { return slot_end_; }
  // Counts saved buffers without handing them out.
  void skip_in_slot(int64_t bytes);
  int64_t slot_bytes() const { return slot_bytes_; }
  int64_t shared_bytes() const { return shared_bytes_; }
  int64_t total_bytes(int slots) const;

 private:
  PassShape shape_;
  std::vector<std::pair<std::string_view, Buffer>> shared_;
  int64_t shared_bytes_ = 0;
  int64_t slot_end_ = 0;
  int64_t slot_bytes_ = 0;
};

// a × b. Refuses, with a JobError, a number of bytes that no machine has.
int64_t checked_bytes(int64_t a, int64_t b);

}  // namespace tlcoord
