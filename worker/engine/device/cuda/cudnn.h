#pragma once

// All that we ask of cuDNN: attention graphs, each compiled for one shape.

#include <cuda_runtime_api.h>

#include <compare>
#include <memory>
#include <string>

#include "common/base/error.h"

namespace tlcoord::cuda {

// cuDNN cannot run a shape on this GPU, or the build has no cuDNN.
class CudnnRefusal : public Error {
 public:
  using Error::Error;
};

// Tensors are bf16, with a row for each token and the heads side by side in it. The log-sum-exp is fp32 and
// dense: [sequences, heads, queries].
struct GraphShape {
  bool is_backward = false;
  bool is_deterministic = true;
  int64_t sequences = 1;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  bool is_causal = true;  // with the last query at the last key's position
  int64_t window = 0;
  int64_t sequence_rows = 0;  // from one sequence's first token to the next one's
  int64_t qkv_stride = 0;     // elements in a row of Q, K and V, and of their gradients
  int64_t out_stride = 0;     // the same for the output

  auto operator<=>(const GraphShape&) const = default;
};

struct GraphArguments {
  void* q = nullptr;
  void* k = nullptr;
  void* v = nullptr;
  void* out = nullptr;
  void* log_sum_exp = nullptr;
  void* d_out = nullptr;  // these four in the backward pass
  void* d_q = nullptr;
  void* d_k = nullptr;
  void* d_v = nullptr;
  float scale = 1;
  void* workspace = nullptr;
};

class AttentionGraph {
 public:
  virtual ~AttentionGraph() = default;

  virtual int64_t workspace_bytes() const = 0;
  virtual void launch(GraphArguments arguments, cudaStream_t stream) = 0;
};

class Cudnn {
 public:
  virtual ~Cudnn() = default;  // after its graphs

  // Takes about a second. Several threads may compile at once.
  virtual std::unique_ptr<AttentionGraph> compile(const GraphShape& shape) = 0;
};

// For the calling thread's GPU.
std::unique_ptr<Cudnn> open_cudnn();
// For a GPU that need not be here, given cuDNN's JSON of its properties. Its graphs cannot be launched.
std::unique_ptr<Cudnn> open_cudnn_for(const std::string& gpu_json);

}  // namespace tlcoord::cuda
