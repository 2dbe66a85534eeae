// cuBLAS, cuBLASLt and cuDNN's back end. A call is one launch. LibTorch's copy of cuDNN's front end is the real one.

#include <cublasLt.h>
#include <cudnn_graph.h>
#include <dlfcn.h>

#include <thread>

#include "mock.h"

namespace mock {

struct Handle {
  Stream stream = nullptr;
};

struct Matrix {
  cudaDataType type;
  uint64_t rows, columns;
  int64_t pitch;
};

struct Product {
  bool transposes_a = false, transposes_b = false;
};

namespace {

int multiply(Stream stream, double seconds = 0) {
  if (fault("ecc", /*once=*/true)) end_context(cudaErrorECCUncorrectable);
  return launch(stream, seconds) == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

/// What cuBLASLt demands of 8-bit matrices.
bool is_supported(const Product& product, const Matrix& a, const Matrix& b) {
  const auto aligned = [&](int bytes) { return a.pitch % bytes == 0 && b.pitch % bytes == 0; };
  if (a.type == CUDA_R_8I) return aligned(4);
  if (a.type != CUDA_R_8F_E4M3) return true;
  return settings().card.capability >= 89 && aligned(16) && product.transposes_a && !product.transposes_b;
}

int new_handle(Handle** handle) {
  *handle = new Handle();
  return forbid_in_capture("a library makes its handle");
}

}  // namespace

// Each has the name of a function that the headers declare with other types, and so is known by a label.
#define STANDS_IN(name, ...)                         \
  GESSO_API int mock_##name(__VA_ARGS__) asm(#name); \
  int mock_##name(__VA_ARGS__)

// NOLINTBEGIN(readability-identifier-naming)
STANDS_IN(cublasCreate_v2, Handle** handle) { return new_handle(handle); }
STANDS_IN(cublasSetStream_v2, Handle* handle, Stream stream) {
  handle->stream = stream;
  return 0;
}
STANDS_IN(cublasSetWorkspace_v2) { return 0; }
STANDS_IN(cublasSetMathMode) { return 0; }
STANDS_IN(cublasGetMathMode) { return 0; }
STANDS_IN(cublasSetPointerMode_v2) { return 0; }
STANDS_IN(cublasGetPointerMode_v2) { return 0; }

STANDS_IN(cublasGemmEx, const Handle* handle, int /*transposes_a*/, int /*transposes_b*/, int m, int n, int k) {
  return multiply(handle->stream, 2.0 * m * n * k / settings().card.flops);
}
STANDS_IN(cublasSgemm_v2, const Handle* handle) {
  return fault("blas-memory", /*once=*/true) ? CUBLAS_STATUS_ALLOC_FAILED : multiply(handle->stream);
}
STANDS_IN(cublasSgemv_v2, const Handle* handle) { return multiply(handle->stream); }
STANDS_IN(cublasSdot_v2, const Handle* handle) { return multiply(handle->stream); }
STANDS_IN(cublasSgemmStridedBatched, const Handle* handle) { return multiply(handle->stream); }
STANDS_IN(cublasGemmStridedBatchedEx, const Handle* handle) { return multiply(handle->stream); }

STANDS_IN(cublasLtMatmulDescCreate, Product** product) {
  *product = new Product();
  return 0;
}
STANDS_IN(cublasLtMatmulDescDestroy, Product* product) {
  delete product;
  return 0;
}
STANDS_IN(cublasLtMatmulDescSetAttribute, Product* product, int which, const int* value) {
  if (which == CUBLASLT_MATMUL_DESC_TRANSA) product->transposes_a = *value != CUBLAS_OP_N;
  if (which == CUBLASLT_MATMUL_DESC_TRANSB) product->transposes_b = *value != CUBLAS_OP_N;
  return 0;
}
STANDS_IN(cublasLtMatrixLayoutCreate, Matrix** matrix, cudaDataType type, uint64_t rows, uint64_t columns,
          int64_t pitch) {
  *matrix = new Matrix{type, rows, columns, pitch};
  return 0;
}
STANDS_IN(cublasLtMatrixLayoutDestroy, Matrix* matrix) {
  delete matrix;
  return 0;
}
STANDS_IN(cublasLtMatrixLayoutSetAttribute) { return 0; }
STANDS_IN(cublasLtMatmulPreferenceCreate) { return 0; }
STANDS_IN(cublasLtMatmulPreferenceDestroy) { return 0; }
STANDS_IN(cublasLtMatmulPreferenceSetAttribute) { return 0; }
STANDS_IN(cublasLtMatmulAlgoGetHeuristic, void* /*handle*/, const Product* product, const Matrix* a, const Matrix* b,
          void* /*c*/, void* /*d*/, void* /*preference*/, int /*wanted*/, cublasLtMatmulHeuristicResult_t* result,
          int* found) {
  *result = {};
  *found = is_supported(*product, *a, *b) ? 1 : 0;
  return *found == 1 ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
}
STANDS_IN(cublasLtMatmul, void* /*handle*/, const Product* product, void* /*alpha*/, void* /*a*/, const Matrix* a,
          void* /*b*/, const Matrix* b, void* /*beta*/, void* /*c*/, const Matrix* c, void* /*d*/, void* /*d_layout*/,
          void* /*algorithm*/, void* /*workspace*/, size_t /*workspace_bytes*/, Stream stream) {
  if (!is_supported(*product, *a, *b)) return CUBLAS_STATUS_NOT_SUPPORTED;
  const Card& card = settings().card;
  const double rate = a->type == CUDA_R_8I ? card.int8_operations : (a->type == CUDA_R_8F_E4M3 ? 2 : 1) * card.flops;
  return multiply(stream, 2 * static_cast<double>(a->rows * a->columns * c->columns) / rate);
}

GESSO_API size_t cudnn_version() asm("cudnnGetVersion");
size_t cudnn_version() {
  static const size_t real = reinterpret_cast<size_t (*)()>(dlsym(RTLD_NEXT, "cudnnGetVersion"))();
  return settings().cudnn_version != 0 ? settings().cudnn_version : real;
}
STANDS_IN(cudnnCreate, Handle** handle) { return new_handle(handle); }
STANDS_IN(cudnnSetStream, Handle* handle, Stream stream) { return mock_cublasSetStream_v2(handle, stream); }
STANDS_IN(cudnnGetStream, const Handle* handle, Stream* stream) {
  *stream = handle->stream;
  return 0;
}
STANDS_IN(cudnnGetLastErrorString, char* text) { return *text = 0; }
STANDS_IN(cudnnBackendCreateDescriptor, int kind, char** descriptor) {
  if (kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR && Operation::current()->name.ends_with("attention_backward") &&
      fault("slow-plans"))
    std::this_thread::sleep_for(std::chrono::seconds(1));
  *descriptor = new char();
  return 0;
}
STANDS_IN(cudnnBackendDestroyDescriptor, const char* descriptor) {
  delete descriptor;
  return 0;
}
STANDS_IN(cudnnBackendSetAttribute) { return 0; }
STANDS_IN(cudnnBackendFinalize) { return 0; }

// Each graph has one engine, with no notes or knobs.
STANDS_IN(cudnnBackendGetAttribute, void* /*descriptor*/, int name, int type, int64_t room, int64_t* found,
          void* values) {
  const bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                         name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
  if (found != nullptr) *found = is_engine || type == CUDNN_TYPE_INT64 ? 1 : 0;
  if (room > 0 && type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
  if (room == 0 || type != CUDNN_TYPE_INT64) return 0;
  int64_t& number = *static_cast<int64_t*>(values) = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE || name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE)
    number = Operation::current()->workspace_bytes;
  return 0;
}
STANDS_IN(cudnnBackendExecute, const Handle* handle) {
  return launch(handle->stream) == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace mock
