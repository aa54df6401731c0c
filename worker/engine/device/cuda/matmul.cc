// cuBLAS is column-major, so it sees each of our matrices transposed. It is asked for outᵀ = bᵀ · aᵀ.

#include "worker/engine/device/cuda/matmul.h"

#include <bit>

namespace tlcoord::cuda {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;
constexpr size_t kMostRecipes = 1 << 16;

using Layout = std::unique_ptr<cublasLtMatrixLayoutOpaque_t, decltype(&cublasLtMatrixLayoutDestroy)>;
using Operation = std::unique_ptr<cublasLtMatmulDescOpaque_t, decltype(&cublasLtMatmulDescDestroy)>;
using Preference =
    std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, decltype(&cublasLtMatmulPreferenceDestroy)>;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw Error("cuBLAS failed: {}", cublasLtGetStatusString(status));
}

template <typename Value>
void set(const Layout& layout, cublasLtMatrixLayoutAttribute_t name, const Value& value) {
  check(cublasLtMatrixLayoutSetAttribute(layout.get(), name, &value, sizeof(Value)));
}

template <typename Value>
void set(const Operation& operation, cublasLtMatmulDescAttributes_t name, const Value& value) {
  check(
      cublasLtMatmulDescSetAttribute(operation.get(), name, static_cast<const void*>(&value), sizeof(Value)));
}

template <typename Value>
void set(const Preference& preference, cublasLtMatmulPreferenceAttributes_t name, const Value& value) {
  check(cublasLtMatmulPreferenceSetAttribute(preference.get(), name, &value, sizeof(Value)));
}

// In bytes. No kernel asks for more than 16.
uint32_t alignment_of(const Tensor& tensor, int64_t batch_stride = 0) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(tensor.data) |
                                batch_stride * size_of(tensor.dtype) | 16);
}

uint32_t alignment_of(const Matrix& matrix, const Gemm& gemm) {
  return alignment_of(matrix.first, gemm.batch > 1 ? matrix.batch_stride : 0);
}

Layout describe(const Matrix& matrix, int64_t batch) {
  const cudaDataType type = matrix.first.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
  cublasLtMatrixLayout_t made = nullptr;
  check(cublasLtMatrixLayoutCreate(&made, type, matrix.first.cols, matrix.first.rows, matrix.row_stride));
  Layout layout(made, cublasLtMatrixLayoutDestroy);
  if (batch > 1) {
    set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  }
  return layout;
}

Operation describe(const Gemm& gemm) {
  cublasLtMatmulDesc_t made = nullptr;
  check(cublasLtMatmulDescCreate(&made, CUBLAS_COMPUTE_32F, CUDA_R_32F));  // not TF32, which has 10 bits
  Operation operation(made, cublasLtMatmulDescDestroy);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, gemm.b.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, gemm.a.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (gemm.bias) {
    set(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data);
  }
  return operation;
}

Preference preference_for(const Gemm& gemm) {
  cublasLtMatmulPreference_t made = nullptr;
  check(cublasLtMatmulPreferenceCreate(&made));
  Preference preference(made, cublasLtMatmulPreferenceDestroy);
  const uint32_t out_alignment = std::min(alignment_of(gemm.out, gemm), alignment_of(gemm.addend));
  set(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(gemm.b, gemm));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(gemm.a, gemm));
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out_alignment);
  set(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out_alignment);
  // The other ways to split a sum keep its parts in the output's type.
  if (gemm.out.first.dtype == DType::kBFloat16)
    set(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
        uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  return preference;
}

// All that the choice of a kernel depends on.
std::array<int64_t, 24> key_of(const Gemm& gemm) {
  std::array<int64_t, 24> key = {gemm.batch, gemm.bias ? alignment_of(gemm.bias) : 0,
                                 alignment_of(gemm.addend)};
  auto* at = key.begin() + 3;
  for (const Matrix& m : {gemm.a, gemm.b, gemm.out}) {
    for (const int64_t part : {m.first.rows, m.first.cols, size_of(m.first.dtype), m.row_stride,
                               m.batch_stride, int64_t{m.is_transposed}, int64_t{alignment_of(m, gemm)}})
      *at++ = part;
  }
  return key;
}

}  // namespace

struct Matmul::Recipe {
  Operation operation;
  Layout a, b, out;
  cublasLtMatmulHeuristicResult_t choice{};
};

Matmul::Matmul(cudaStream_t stream, Device& device)
    : stream_(stream), workspace_(device.allocate(kWorkspaceBytes)) {
  check(cublasLtCreate(&handle_));
}

Matmul::~Matmul() { cublasLtDestroy(handle_); }

std::unique_ptr<Matmul::Recipe> Matmul::choose(const Gemm& gemm) {
  auto recipe =
      std::make_unique<Recipe>(Recipe{describe(gemm), describe(gemm.a, gemm.batch),
                                      describe(gemm.b, gemm.batch), describe(gemm.out, gemm.batch)});
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_, recipe->operation.get(), recipe->b.get(), recipe->a.get(), recipe->out.get(),
      recipe->out.get(), preference_for(gemm).get(), 1, &recipe->choice, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status);
  if (found == 0) {
    throw InputError("cuBLAS has no kernel for a matmul of {} × {}; use sizes that are multiples of 8",
                     gemm.out.first.rows, gemm.out.first.cols);
  }
  return recipe;
}

void Matmul::operator()(const Gemm& gemm) {
  // An expert's rows differ from pass to pass. A shape that is forgotten gets the same kernel again.
  if (recipes_.size() >= kMostRecipes) recipes_.clear();
  std::unique_ptr<Recipe>& recipe = recipes_[key_of(gemm)];
  if (!recipe) recipe = choose(gemm);
  if (gemm.bias) set(recipe->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias.data);
  const float beta = gemm.addend ? 1 : 0;
  const Tensor& addend = gemm.addend ? gemm.addend : gemm.out.first;
  check(cublasLtMatmul(handle_, recipe->operation.get(), &gemm.scale, gemm.b.first.data, recipe->b.get(),
                       gemm.a.first.data, recipe->a.get(), &beta, addend.data, recipe->out.get(),
                       gemm.out.first.data, recipe->out.get(), &recipe->choice.algo, workspace_.get(),
                       kWorkspaceBytes, stream_));
}

}  // namespace tlcoord::cuda
