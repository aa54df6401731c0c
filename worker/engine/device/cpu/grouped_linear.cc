// The experts' grouped matmuls, and how threads share them.

#include <omp.h>

#include <algorithm>
#include <vector>

#include "worker/engine/device/cpu/cpu_kernels.h"
#include "worker/engine/device/cpu/matmul.h"
#include "worker/engine/device/cpu/thin_matmul.h"
#include "worker/engine/device/cpu/work.h"

namespace tlcoord {
namespace {

// A part of one expert's output.
struct Task {
  ExpertRows group;
  Range part;
};

// One thread takes a whole expert, whose operands then stay in its cache. Only an expert with so many rows
// that it would keep the other threads waiting is shared, by cutting `side` of its output. No sum depends on
// that.
template <typename Multiply>
void for_each_expert(ExpertGroups groups, int64_t side, Multiply multiply) {
  constexpr int64_t kTasksPerThread = 4;
  const int threads = omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
  const int64_t all_rows = groups.back().rows.end;
  std::vector<Task> tasks;
  for (const ExpertRows& group : groups) {
    const int64_t parts =
        threads == 1 ? 1 : ceil_div(group.rows.size() * kTasksPerThread * threads, all_rows);
    const int64_t size = round_up(ceil_div(side, parts), cpu::kWidestPanel);
    for (int64_t index = 0; index < ceil_div(side, size); ++index)
      tasks.push_back({group, chunk(side, size, index)});
  }
  cpu::for_each_index(std::ssize(tasks),
                      [&](int64_t index) { multiply(tasks[index].group, tasks[index].part); });
}

}  // namespace

void CpuExpertKernels::for_each_batch(ExpertGroups groups,
                                      const std::function<void(const ExpertBatch&)>& kernels) {
  std::vector<ExpertRows> largest_first(groups.begin(), groups.end());
  std::ranges::stable_sort(largest_first, std::greater<>(),
                           [](const ExpertRows& group) { return group.rows.size(); });
  const int64_t most_rows = largest_first.front().rows.size();
  // An expert with more than a thread's share of the rows would keep the other threads waiting.
  if (most_rows * omp_get_max_threads() > groups.back().rows.end)
    return ExpertKernels::for_each_batch(groups, kernels);

#pragma omp parallel for schedule(dynamic)
  for (const auto& group : largest_first) {
    const ExpertRows alone{group.expert, {0, group.rows.size()}};
    const int64_t scratch = omp_get_thread_num() * most_rows;
    kernels({group.rows, {&alone, 1}, {scratch, scratch + group.rows.size()}});
  }
}

void CpuExpertKernels::grouped_linear(Tensor x, Tensor weights, ExpertGroups groups, Tensor y) {
  for_each_expert(groups, y.cols, [&](const ExpertRows& group, Range cols) {
    const Tensor own_x = x.row_range(group.rows);
    const Tensor own_y = y.row_range(group.rows);
    const Tensor weight = matrix_of_expert(weights, group.expert, y.cols);
    if (own_x.rows <= cpu::kMostThinRows) {
      thread_local cpu::ThinInput input;
      input.pack(own_x, weight);
      cpu::thin_matmul(input, weight, {}, {}, cols, own_y);
    } else {
      cpu::multiply_part({own_x, MatrixView(weight).transposed(), own_y}, {0, own_y.rows}, cols);
    }
  });
}

void CpuExpertKernels::grouped_input_gradient(Tensor dy, Tensor weights, ExpertGroups groups, Tensor dx) {
  for_each_expert(groups, dx.cols, [&](const ExpertRows& group, Range cols) {
    cpu::multiply_part({dy.row_range(group.rows), matrix_of_expert(weights, group.expert, dy.cols),
                        dx.row_range(group.rows)},
                       {0, group.rows.size()}, cols);
  });
}

void CpuExpertKernels::grouped_weight_gradient(Tensor dy, Tensor x, ExpertGroups groups, Tensor d_weights) {
  for_each_expert(groups, dy.cols, [&](const ExpertRows& group, Range rows) {
    const Tensor sums = matrix_of_expert(d_weights, group.expert, dy.cols);
    cpu::multiply_part(
        {MatrixView(dy.row_range(group.rows)).transposed(), x.row_range(group.rows), sums, sums}, rows,
        {0, sums.cols});
  });
}

}  // namespace tlcoord
