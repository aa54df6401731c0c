// cuBLASLt: D = alpha × op(A) · op(B) + beta × C + bias, column-major.

#include <cublasLt.h>

#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/base/dtype.h"
#include "common/base/hash.h"
#include "tests/emulation/gpu.h"

using namespace tlcoord::emulation;
using tlcoord::BFloat16;

namespace {

struct Layout {
  cudaDataType type;
  int64_t rows, cols, leading;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  size_t width() const { return type == CUDA_R_16BF ? 2 : 4; }
  size_t bytes() const { return ((batch - 1) * batch_stride + (cols - 1) * leading + rows) * width(); }
  int64_t index(int64_t matrix, int64_t row, int64_t col) const {
    return matrix * batch_stride + col * leading + row;
  }
  float read(const void* data, int64_t at) const {
    return type == CUDA_R_16BF ? static_cast<const BFloat16*>(data)[at] : static_cast<const float*>(data)[at];
  }
  std::string text() const {
    return fmt::format("{} {} {} {} {} {};", int{type}, rows, cols, leading, batch, batch_stride);
  }
};

struct Operation {
  int32_t op_a = CUBLAS_OP_N;
  int32_t op_b = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
};

struct Preference {
  uint64_t workspace = 0;
  std::array<uint32_t, 4> alignments = {256, 256, 256, 256};
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

// What the heuristic's answer was made for.
struct Algorithm {
  uint64_t problem;
  Preference preference;
};

struct Problem {
  Operation operation;
  Layout a, b, c, d;

  Problem(const void* desc, const void* a_desc, const void* b_desc, const void* c_desc, const void* d_desc)
      : operation(*static_cast<const Operation*>(desc)),
        a(*static_cast<const Layout*>(a_desc)),
        b(*static_cast<const Layout*>(b_desc)),
        c(*static_cast<const Layout*>(c_desc)),
        d(*static_cast<const Layout*>(d_desc)) {
    require(d.rows == (transposes_a() ? a.cols : a.rows) && d.cols == (transposes_b() ? b.rows : b.cols) &&
                depth() == (transposes_b() ? b.cols : b.rows) && c.rows == d.rows && c.cols == d.cols,
            "the shapes of a product must agree");
    require(a.batch == d.batch && b.batch == d.batch && c.batch == d.batch, "batch counts must agree");
    require(a.type == b.type && c.type == d.type && a.width() <= d.width(), "these types have no kernel");
    require(has_bias() ? operation.bias != nullptr : operation.epilogue == CUBLASLT_EPILOGUE_DEFAULT,
            "the bias epilogue needs its pointer, and is the only one emulated");
  }

  bool transposes_a() const { return operation.op_a == CUBLAS_OP_T; }
  bool transposes_b() const { return operation.op_b == CUBLAS_OP_T; }
  bool has_bias() const { return operation.epilogue == CUBLASLT_EPILOGUE_BIAS; }
  int64_t depth() const { return transposes_a() ? a.rows : a.cols; }
  uint64_t fingerprint() const {
    return tlcoord::checksum(fmt::format("{} {} {} {}", operation.op_a, operation.op_b, operation.epilogue,
                                         a.text() + b.text() + c.text() + d.text()));
  }

  void compute(float alpha, const void* in_a, const void* in_b, float beta, const void* in_c,
               void* out) const {
    std::vector<double> row(depth());
    std::vector<double> columns(depth() * d.cols);
    for (int64_t matrix = 0; matrix < d.batch; ++matrix) {
      for (int64_t j = 0; j < d.cols; ++j) {
        for (int64_t k = 0; k < depth(); ++k)
          columns[j * depth() + k] =
              b.read(in_b, transposes_b() ? b.index(matrix, j, k) : b.index(matrix, k, j));
      }
      for (int64_t i = 0; i < d.rows; ++i) {
        for (int64_t k = 0; k < depth(); ++k)
          row[k] = a.read(in_a, transposes_a() ? a.index(matrix, k, i) : a.index(matrix, i, k));
        for (int64_t j = 0; j < d.cols; ++j) {
          double value = alpha * std::inner_product(row.begin(), row.end(), &columns[j * depth()], 0.0);
          if (beta != 0) value += beta * c.read(in_c, c.index(matrix, i, j));
          if (has_bias()) value += d.read(operation.bias, i);
          write(out, d.index(matrix, i, j), static_cast<float>(value));
        }
      }
    }
  }

  void write(void* out, int64_t at, float value) const {
    if (d.type == CUDA_R_16BF) static_cast<BFloat16*>(out)[at] = BFloat16(value);
    if (d.type == CUDA_R_32F) static_cast<float*>(out)[at] = value;
  }
};

// With TL_EMULATED_BAD_GPU, the GPU of that number gets the last bit of one value of each matmul wrong.
bool flips_a_bit() {
  const char* bad = std::getenv("TL_EMULATED_BAD_GPU");
  const char* own = std::getenv("CUDA_VISIBLE_DEVICES");
  return bad != nullptr && own != nullptr && std::strcmp(bad, own) == 0;
}

template <typename Field>
cublasStatus_t assign(Field& field, const void* value, size_t bytes) {
  require(bytes == sizeof(Field), "an attribute has a fixed size");
  std::memcpy(static_cast<void*>(&field), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object, typename Handle>
cublasStatus_t create(Handle* handle, Object object) {
  *handle = reinterpret_cast<Handle>(new Object(std::move(object)));
  return CUBLAS_STATUS_SUCCESS;
}

template <typename Object>
cublasStatus_t destroy(void* handle) {
  delete static_cast<Object*>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return "not emulated"; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* lightHandle) { return create(lightHandle, current_gpu()); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t lightHandle) { return destroy<std::string>(lightHandle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t matLayout) {
  return destroy<Layout>(matLayout);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t matmulDesc) {
  return destroy<Operation>(matmulDesc);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* pref) {
  return create(pref, Preference());
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t pref) {
  return destroy<Preference>(pref);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* matLayout, cudaDataType type, uint64_t rows,
                                          uint64_t cols, int64_t ld) {
  require(type == CUDA_R_16BF || type == CUDA_R_32F, "only bf16 and fp32 are emulated");
  require(rows > 0 && cols > 0 && ld >= static_cast<int64_t>(rows),
          "the leading dimension is at least the rows");
  return create(matLayout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(cols), ld});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* matmulDesc, cublasComputeType_t computeType,
                                        cudaDataType_t scaleType) {
  require(computeType == CUBLAS_COMPUTE_32F && scaleType == CUDA_R_32F, "only fp32 sums are emulated");
  return create(matmulDesc, Operation());
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t matLayout,
                                                cublasLtMatrixLayoutAttribute_t attr, const void* buf,
                                                size_t sizeInBytes) {
  Layout& layout = *reinterpret_cast<Layout*>(matLayout);
  if (attr == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return assign(layout.batch, buf, sizeInBytes);
  if (attr == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)
    return assign(layout.batch_stride, buf, sizeInBytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t matmulDesc,
                                              cublasLtMatmulDescAttributes_t attr, const void* buf,
                                              size_t sizeInBytes) {
  Operation& operation = *reinterpret_cast<Operation*>(matmulDesc);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSA) return assign(operation.op_a, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_TRANSB) return assign(operation.op_b, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_EPILOGUE) return assign(operation.epilogue, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return assign(operation.bias, buf, sizeInBytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t pref,
                                                    cublasLtMatmulPreferenceAttributes_t attr,
                                                    const void* buf, size_t sizeInBytes) {
  Preference& preference = *reinterpret_cast<Preference*>(pref);
  if (attr == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(preference.workspace, buf, sizeInBytes);
  if (attr == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK)
    return assign(preference.reductions, buf, sizeInBytes);
  if (attr >= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES &&
      attr <= CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES)
    return assign(preference.alignments.at(attr - CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES), buf,
                  sizeInBytes);
  return CUBLAS_STATUS_NOT_SUPPORTED;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*lightHandle*/,
                                              cublasLtMatmulDesc_t operationDesc,
                                              cublasLtMatrixLayout_t Adesc, cublasLtMatrixLayout_t Bdesc,
                                              cublasLtMatrixLayout_t Cdesc, cublasLtMatrixLayout_t Ddesc,
                                              cublasLtMatmulPreference_t preference, int requestedAlgoCount,
                                              cublasLtMatmulHeuristicResult_t heuristicResultsArray[],
                                              int* returnAlgoCount) {
  require(requestedAlgoCount >= 1, "at least one algorithm must be asked for");
  const Algorithm algorithm{Problem(operationDesc, Adesc, Bdesc, Cdesc, Ddesc).fingerprint(),
                            *reinterpret_cast<Preference*>(preference)};
  static_assert(sizeof(algorithm) <= sizeof(cublasLtMatmulAlgo_t));
  std::memcpy(heuristicResultsArray[0].algo.data, &algorithm, sizeof(algorithm));
  *returnAlgoCount = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t /*lightHandle*/, cublasLtMatmulDesc_t computeDesc,
                              const void* alpha, const void* A, cublasLtMatrixLayout_t Adesc, const void* B,
                              cublasLtMatrixLayout_t Bdesc, const void* beta, const void* C,
                              cublasLtMatrixLayout_t Cdesc, void* D, cublasLtMatrixLayout_t Ddesc,
                              const cublasLtMatmulAlgo_t* algo, void* workspace, size_t workspaceSizeInBytes,
                              cudaStream_t stream) {
  const Problem problem(computeDesc, Adesc, Bdesc, Cdesc, Ddesc);
  const Algorithm& algorithm = *reinterpret_cast<const Algorithm*>(algo);
  require(algorithm.problem == problem.fingerprint(),
          "an algorithm is for the problem that it was chosen for");
  require(workspaceSizeInBytes >= algorithm.preference.workspace &&
              reinterpret_cast<uintptr_t>(workspace) % 256 == 0,
          "the workspace must be as promised, and aligned to 256 bytes");
  require_on_device(workspace, workspaceSizeInBytes);
  const std::array<std::pair<const void*, Layout>, 4> operands = {
      {{A, problem.a}, {B, problem.b}, {C, problem.c}, {D, problem.d}}};
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto& [data, layout] = operands[i];
    require_on_device(data, layout.bytes());
    require((reinterpret_cast<uintptr_t>(data) | layout.batch_stride * layout.width()) %
                    algorithm.preference.alignments[i] ==
                0,
            "an operand must be as aligned as promised");
    const bool is_in_place = i >= 2 && data == D && layout.text() == problem.d.text();
    require(is_in_place || !overlap(data, layout.bytes(), D, problem.d.bytes()),
            "D may overlap only an identical C");
  }
  if (problem.has_bias()) require_on_device(problem.operation.bias, problem.d.rows * problem.d.width());
  enqueue(stream, [=, scale = *static_cast<const float*>(alpha), keep = *static_cast<const float*>(beta)] {
    problem.compute(scale, A, B, keep, C, D);
    if (flips_a_bit()) *static_cast<uint8_t*>(D) ^= 1;
  });
  return CUBLAS_STATUS_SUCCESS;
}
