#include <vector>

#include "worker/engine/device/cuda/cuda_kernels.h"
#include "worker/engine/device/cuda/kernels/kernels.h"

namespace tlcoord::cuda {
namespace {

// Up to here a matmul takes less time than its launch, as when generating.
constexpr int64_t kMostThinRows = 16;

}  // namespace

void CudaExpertKernels::route(const Routes& routes, Tensor counts) { cuda::route(queue_, routes, counts); }

void CudaExpertKernels::dispatch(Tensor x, Tensor places, Tensor weights, Tensor routed) {
  dispatch_rows(queue_, x, places, weights, routed);
}

void CudaExpertKernels::combine(Tensor routed, Tensor places, Tensor weights, Tensor residual, Tensor y) {
  combine_rows(queue_, routed, places, weights, residual, y);
}

void CudaExpertKernels::grouped_linear(Tensor x, Tensor weights, ExpertGroups groups, Tensor y) {
  std::vector<ExpertRows> thin;
  for (const ExpertRows& group : groups) {
    if (group.rows.size() <= kMostThinRows && weights.dtype == x.dtype) {
      thin.push_back(group);
    } else {
      dense_.linear(x.row_range(group.rows), matrix_of_expert(weights, group.expert, y.cols), {}, {},
                    y.row_range(group.rows));
    }
  }
  thin_grouped_linear(queue_, x, weights, thin, y);
}

void CudaExpertKernels::grouped_input_gradient(Tensor dy, Tensor weights, ExpertGroups groups, Tensor dx) {
  for (const auto& [expert, rows] : groups)
    dense_.linear_input_gradient(dy.row_range(rows), matrix_of_expert(weights, expert, dy.cols),
                                 dx.row_range(rows));
}

void CudaExpertKernels::grouped_weight_gradient(Tensor dy, Tensor x, ExpertGroups groups, Tensor d_weights) {
  for (const auto& [expert, rows] : groups)
    dense_.linear_weight_gradient(dy.row_range(rows), x.row_range(rows),
                                  matrix_of_expert(d_weights, expert, dy.cols));
}

void CudaExpertKernels::dot_rows(Tensor a, Tensor b, Tensor dots) { cuda::dot_rows(queue_, a, b, dots); }

void CudaExpertKernels::count_choices(Tensor choices, Tensor sequence_starts, Tensor counts) {
  cuda::count_choices(queue_, choices, sequence_starts, counts);
}

void CudaExpertKernels::route_backward(const Routes& routes, Tensor weight_gradients, const AuxLoss& aux,
                                       Tensor d_logits) {
  cuda::route_backward(queue_, routes, weight_gradients, aux, d_logits);
}

}  // namespace tlcoord::cuda
