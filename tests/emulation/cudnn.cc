// Takes the place of device/cuda/cudnn.cc. It computes a graph's true result, rounding to bf16 where cuDNN's
// kernels do. tests/cudnn gives the same shapes to the real library.

#include "worker/engine/device/cuda/cudnn.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/dtype.h"
#include "tests/emulation/gpu.h"

namespace tlcoord::cuda {
namespace {

using emulation::require;
using Row = std::vector<float>;

std::atomic<int> graphs_compiled = 0;

float rounded(float value) { return BFloat16(value); }
float dot(const Row& a, const Row& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }
void add_scaled(float factor, const Row& terms, Row& sums) {
  for (size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
}

// One head of one sequence, in one of the graph's tensors.
struct Head {
  BFloat16* first;
  int64_t rows;
  int64_t stride;
  int64_t dim;

  std::vector<Row> read() const {
    std::vector<Row> all;
    for (int64_t row = 0; row < rows; ++row)
      all.emplace_back(first + row * stride, first + row * stride + dim);
    return all;
  }
  std::vector<Row> zeros() const { return std::vector(rows, Row(dim)); }
  void write(const std::vector<Row>& all) const {
    for (int64_t i = 0; i < rows * dim; ++i)
      first[i / dim * stride + i % dim] = BFloat16(all[i / dim][i % dim]);
  }
};

class Launch {
 public:
  Launch(const GraphShape& shape, const GraphArguments& at) : shape_(shape), at_(at) {}

  void run() {
    const int64_t group = shape_.heads / shape_.kv_heads;
    for (sequence_ = 0; sequence_ < shape_.sequences; ++sequence_) {
      for (int64_t kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
        k_ = by_key(at_.k, kv_head).read();
        v_ = by_key(at_.v, kv_head).read();
        const Range heads{kv_head * group, (kv_head + 1) * group};
        if (shape_.is_backward) {
          backward(kv_head, heads);
        } else {
          for (int64_t head = heads.begin; head < heads.end; ++head) forward(head);
        }
      }
    }
  }

 private:
  Head head_in(void* tensor, int64_t head, int64_t rows, int64_t stride) const {
    BFloat16* first =
        static_cast<BFloat16*>(tensor) + sequence_ * shape_.sequence_rows * stride + head * shape_.head_dim;
    require(reinterpret_cast<uintptr_t>(first) % 16 == 0 && stride % 8 == 0,
            "cuDNN's rows are aligned to 16 bytes");
    emulation::require_on_device(first, ((rows - 1) * stride + shape_.head_dim) * sizeof(BFloat16));
    return {first, rows, stride, shape_.head_dim};
  }
  Head by_key(void* tensor, int64_t head) const {
    return head_in(tensor, head, shape_.keys, shape_.qkv_stride);
  }
  Head by_query(void* tensor, int64_t head) const {
    return head_in(tensor, head, shape_.queries, shape_.qkv_stride);
  }
  Head as_output(void* tensor, int64_t head) const {
    return head_in(tensor, head, shape_.queries, shape_.out_stride);
  }
  float& log_sum_exp(int64_t head, int64_t query) const {
    return static_cast<float*>(at_.log_sum_exp)[(sequence_ * shape_.heads + head) * shape_.queries + query];
  }

  Range seen_by(int64_t query) const {
    if (!shape_.is_causal) return {0, shape_.keys};
    const int64_t end = query + shape_.keys - shape_.queries + 1;
    return {shape_.window > 0 ? std::max<int64_t>(0, end - shape_.window) : 0, end};
  }

  void forward(int64_t head) const {
    const std::vector<Row> q = by_query(at_.q, head).read();
    std::vector<Row> out = as_output(at_.out, head).zeros();
    for (int64_t query = 0; query < shape_.queries; ++query) {
      const Range keys = seen_by(query);
      Row scores;
      for (int64_t key = keys.begin; key < keys.end; ++key)
        scores.push_back(at_.scale * dot(q[query], k_[key]));
      const float most = *std::ranges::max_element(scores);
      double total = 0;
      for (float& score : scores) total += score = std::exp(score - most);
      for (int64_t key = keys.begin; key < keys.end; ++key)
        add_scaled(rounded(scores[key - keys.begin]) / total, v_[key], out[query]);
      log_sum_exp(head, query) = most + std::log(total);
    }
    as_output(at_.out, head).write(out);
  }

  void backward(int64_t kv_head, Range heads) const {
    const std::vector<Row> zeros = by_key(at_.d_k, kv_head).zeros();
    std::array group_sums = {zeros, zeros};  // of dK and dV
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      const std::vector<Row> q = by_query(at_.q, head).read();
      const std::vector<Row> out = as_output(at_.out, head).read();
      const std::vector<Row> d_out = as_output(at_.d_out, head).read();
      std::vector<Row> d_q = by_query(at_.d_q, head).zeros();
      std::array own = {zeros, zeros};
      for (int64_t query = 0; query < shape_.queries; ++query) {
        const float expected = dot(out[query], d_out[query]);
        for (int64_t key = seen_by(query).begin; key < seen_by(query).end; ++key) {
          const float weight = std::exp(at_.scale * dot(q[query], k_[key]) - log_sum_exp(head, query));
          const float d_score = rounded(at_.scale * weight * (dot(d_out[query], v_[key]) - expected));
          add_scaled(d_score, k_[key], d_q[query]);
          add_scaled(d_score, q[query], own[0][key]);
          add_scaled(rounded(weight), d_out[query], own[1][key]);
        }
      }
      by_query(at_.d_q, head).write(d_q);
      for (int64_t i = 0; i < shape_.keys * shape_.head_dim; ++i) {
        const auto [key, col] = std::div(i, shape_.head_dim);
        for (const int part : {0, 1}) group_sums[part][key][col] += rounded(own[part][key][col]);
      }
    }
    by_key(at_.d_k, kv_head).write(group_sums[0]);
    by_key(at_.d_v, kv_head).write(group_sums[1]);
  }

  GraphShape shape_;
  GraphArguments at_;
  int64_t sequence_ = 0;
  std::vector<Row> k_;
  std::vector<Row> v_;
};

class EmulatedGraph final : public AttentionGraph {
 public:
  explicit EmulatedGraph(const GraphShape& shape) : shape_(shape) {}

  // About what an H100 asks for.
  int64_t workspace_bytes() const override {
    if (!shape_.is_backward) return 256;
    const int64_t keys = round_up(shape_.keys, 128);
    const int64_t scores = shape_.is_deterministic ? round_up(shape_.queries, 128) * keys : 0;
    return shape_.sequences * shape_.heads * (2 * scores + 8 * keys * shape_.head_dim);
  }

  void launch(GraphArguments arguments, cudaStream_t stream) override {
    emulation::require_on_device(arguments.workspace, workspace_bytes());
    require(reinterpret_cast<uintptr_t>(arguments.log_sum_exp) % (shape_.queries % 4 == 0 ? 16 : 4) == 0,
            "the log-sum-exp is aligned as its graph declares");
    emulation::enqueue(stream, [shape = shape_, arguments, bytes = workspace_bytes()] {
      std::memset(arguments.workspace, 0xFF, bytes);
      Launch(shape, arguments).run();
    });
  }

 private:
  GraphShape shape_;
};

class EmulatedCudnn final : public Cudnn {
 public:
  std::unique_ptr<AttentionGraph> compile(const GraphShape& shape) override {
    emulation::current_gpu();
    if (std::getenv("TL_EMULATED_CUDNN_REFUSES") != nullptr) throw CudnnRefusal("cuDNN refuses its shape");
    require(shape.head_dim % 8 == 0 && shape.heads % shape.kv_heads == 0, "cuDNN has rules for heads");
    require(shape.keys > 1 && (!shape.is_causal || shape.queries <= shape.keys),
            "cuDNN has rules for lengths");
    ++graphs_compiled;
    return std::make_unique<EmulatedGraph>(shape);
  }
};

}  // namespace

std::unique_ptr<Cudnn> open_cudnn() { return std::make_unique<EmulatedCudnn>(); }

}  // namespace tlcoord::cuda

int emulated_graphs_compiled() { return tlcoord::cuda::graphs_compiled; }
