#include "worker/engine/device/cuda/cudnn.h"

#include <cudnn_frontend.h>

#include <mutex>

namespace tlcoord::cuda {
namespace {

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

enum Id : int64_t { kQ = 1, kK, kV, kOut, kLogSumExp, kScale, kDOut, kDQ, kDK, kDV };

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw Error("cuDNN failed: {}", cudnnGetErrorString(status));
}

void check_accepted(fe::error_t status) {
  if (status.is_bad())
    throw CudnnRefusal("cuDNN {} refuses its shape: {}", cudnnGetVersion(), status.get_message());
}

// Gives a tensor of the graph its id, dimensions and strides.
Node place(const Node& node, Id id, const GraphShape& shape) {
  node->set_uid(id);
  if (id == kLogSumExp) {
    node->set_data_type(fe::DataType_t::FLOAT)
        .set_alignment(shape.queries % 4 == 0 ? 16 : 4)
        .set_dim({shape.sequences, shape.heads, shape.queries, 1})
        .set_stride({shape.heads * shape.queries, shape.queries, 1, 1});
    return node;
  }
  const bool is_by_key = id == kK || id == kV || id == kDK || id == kDV;
  const int64_t row_stride = id == kOut || id == kDOut ? shape.out_stride : shape.qkv_stride;
  node->set_dim({shape.sequences, is_by_key ? shape.kv_heads : shape.heads,
                 is_by_key ? shape.keys : shape.queries, shape.head_dim})
      .set_stride({shape.sequence_rows * row_stride, shape.head_dim, row_stride, 1});
  return node;
}

// `Attributes` is that of the forward or the backward pass.
template <typename Attributes>
Attributes masked(const GraphShape& shape, const Node& scale) {
  Attributes attributes;
  attributes.set_attn_scale(scale);
  if (shape.is_causal) {
    attributes.set_diagonal_band_right_bound(0).set_diagonal_alignment(
        shape.queries == shape.keys ? fe::DiagonalAlignment_t::TOP_LEFT
                                    : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
  }
  if (shape.window > 0) attributes.set_diagonal_band_left_bound(static_cast<int>(shape.window));
  return attributes;
}

std::unique_ptr<Graph> describe(const GraphShape& shape) {
  auto graph = std::make_unique<Graph>();
  graph->set_io_data_type(fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Id id) { return place(graph->tensor(fe::graph::Tensor_attributes()), id, shape); };
  const auto output = [&](const Node& node, Id id) { place(node, id, shape)->set_output(true); };
  const Node q = input(kQ);
  const Node k = input(kK);
  const Node v = input(kV);
  const Node scale = graph->tensor(fe::graph::Tensor_attributes()  // given at launch: it can differ by layer
                                       .set_uid(kScale)
                                       .set_dim({1, 1, 1, 1})
                                       .set_stride({1, 1, 1, 1})
                                       .set_is_pass_by_value(true)
                                       .set_data_type(fe::DataType_t::FLOAT));
  if (shape.is_backward) {
    const auto [d_q, d_k, d_v] =
        graph->sdpa_backward(q, k, v, input(kOut), input(kDOut), input(kLogSumExp),
                             masked<fe::graph::SDPA_backward_attributes>(shape, scale)
                                 .set_deterministic_algorithm(shape.is_deterministic));
    output(d_q, kDQ);
    output(d_k, kDK);
    output(d_v, kDV);
  } else {
    const auto [out, log_sum_exp] =
        graph->sdpa(q, k, v, masked<fe::graph::SDPA_attributes>(shape, scale).set_generate_stats(true));
    output(out, kOut);
    output(log_sum_exp, kLogSumExp);
  }
  return graph;
}

class CompiledGraph final : public AttentionGraph {
 public:
  CompiledGraph(std::unique_ptr<Graph> graph, cudnnHandle_t handle)
      : graph_(std::move(graph)), handle_(handle) {}

  int64_t workspace_bytes() const override { return graph_->get_workspace_size(); }

  void launch(GraphArguments at, cudaStream_t stream) override {
    std::unordered_map<int64_t, void*> addresses = {
        {kQ, at.q},         {kK, at.k}, {kV, at.v}, {kOut, at.out}, {kLogSumExp, at.log_sum_exp},
        {kScale, &at.scale}};
    if (at.d_out != nullptr)
      addresses.insert({{kDOut, at.d_out}, {kDQ, at.d_q}, {kDK, at.d_k}, {kDV, at.d_v}});
    check(cudnnSetStream(handle_, stream));
    if (fe::error_t status = graph_->execute(handle_, addresses, at.workspace); status.is_bad())
      throw Error("cuDNN failed: {}", status.get_message());
  }

 private:
  std::unique_ptr<Graph> graph_;
  cudnnHandle_t handle_;
};

// It has either a handle, or the description of a GPU.
class Library final : public Cudnn {
 public:
  Library() { check(cudnnCreate(&handle_)); }
  explicit Library(const std::string& gpu_json) : described_gpu_(std::make_shared<fe::DeviceProperties>()) {
    check_accepted(described_gpu_->deserialize({gpu_json.begin(), gpu_json.end()}));
  }
  ~Library() override {
    if (handle_ != nullptr) cudnnDestroy(handle_);
  }

  std::unique_ptr<AttentionGraph> compile(const GraphShape& shape) override {
    std::unique_ptr<Graph> graph = choose_kernel(shape);
    check_accepted(graph->build_plans());  // the slow part, which runs NVRTC and needs no handle
    return std::make_unique<CompiledGraph>(std::move(graph), handle_);
  }

 private:
  std::unique_ptr<Graph> choose_kernel(const GraphShape& shape) {
    const std::lock_guard lock(mutex_);  // a handle takes one thread at a time
    std::unique_ptr<Graph> graph = describe(shape);
    graph->set_device_properties(described_gpu_);
    check_accepted(graph->validate());
    check_accepted(graph->build_operation_graph(handle_));
    check_accepted(graph->create_execution_plans({fe::HeurMode_t::A}));
    check_accepted(graph->check_support());
    return graph;
  }

  std::mutex mutex_;
  cudnnHandle_t handle_ = nullptr;
  std::shared_ptr<fe::DeviceProperties> described_gpu_;
};

}  // namespace

std::unique_ptr<Cudnn> open_cudnn() { return std::make_unique<Library>(); }

std::unique_ptr<Cudnn> open_cudnn_for(const std::string& gpu_json) {
  return std::make_unique<Library>(gpu_json);
}

}  // namespace tlcoord::cuda
