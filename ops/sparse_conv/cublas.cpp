#include "sparse_conv/cublas.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>

namespace fatops::detail::convolution {
namespace {

using Handle = void*;

template <typename Real>
using Gemm = int (*)(Handle, int transposes_a, int transposes_b, int m, int n, int k, const Real* alpha, const void* a,
                     int lda, const void* b, int ldb, const Real* beta, void* c, int ldc);

using BatchedGemm = int (*)(Handle, int transposes_a, int transposes_b, int m, int n, int k, const void* alpha,
                            const void* a, int a_type, int lda, long long a_stride, const void* b, int b_type, int ldb,
                            long long b_stride, const void* beta, void* c, int c_type, int ldc, long long c_stride,
                            int count, int arithmetic, int algorithm);

// Each function returns 0 on success.
struct Api {
  int (*context_id)(void* context, unsigned long long* id);
  int (*exchange_capture_mode)(int* mode);
  int (*create)(Handle*);
  int (*set_stream)(Handle, void* stream);
  int (*set_workspace)(Handle, void* workspace, size_t bytes);
  Gemm<float> sgemm;
  Gemm<double> dgemm;
  BatchedGemm batched_gemm;
};

template <typename Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

// cuBLAS 13 has no code for cards before sm_75 and needs a newer driver, so of two that are not loaded 12 is safer.
void* open_cublas() {
  for (const int flags : {RTLD_LAZY | RTLD_NOLOAD, RTLD_LAZY}) {
    for (const char* name : {"libcublas.so.12", "libcublas.so.13", "libcublas.so.11"}) {
      if (void* library = dlopen(name, flags)) return library;
    }
  }
  return nullptr;
}

std::optional<Api> load_api() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* cublas = driver != nullptr ? open_cublas() : nullptr;
  Api api{};
  const bool is_whole =
      cublas != nullptr && find(driver, "cuCtxGetId", api.context_id) &&
      find(driver, "cuThreadExchangeStreamCaptureMode", api.exchange_capture_mode) &&
      find(cublas, "cublasCreate_v2", api.create) && find(cublas, "cublasSetStream_v2", api.set_stream) &&
      find(cublas, "cublasSetWorkspace_v2", api.set_workspace) && find(cublas, "cublasSgemm_v2", api.sgemm) &&
      find(cublas, "cublasDgemm_v2", api.dgemm) && find(cublas, "cublasGemmStridedBatchedEx", api.batched_gemm);
  return is_whole ? std::optional(api) : std::nullopt;
}

// Queues work on one handle for each CUDA context. A handle holds the stream and the workspace, hence the lock.
class Cublas {
 public:
  static Cublas& instance() {
    static auto* const cublas = new Cublas;  // Never destroyed: at exit the driver may be gone.
    return *cublas;
  }

  bool is_usable() {
    const std::scoped_lock lock(mutex_);
    return handle() != nullptr;
  }

  template <typename Body>
  void queue(void* stream, void* workspace, int64_t workspace_bytes, const Body& body) {
    const std::scoped_lock lock(mutex_);
    Handle own = handle();
    if (!api_ || own == nullptr) fail(Code::runtime_error, "cuBLAS has no handle for this CUDA context");
    // Setting the stream resets the workspace. With cuBLAS's own, streams would share it and results need not repeat.
    int status = api_->set_stream(own, stream);
    if (status == 0) status = api_->set_workspace(own, workspace, workspace_bytes);
    if (status == 0) status = body(*api_, own);
    if (status != 0) fail(Code::runtime_error, "cuBLAS failed with status ", status);
  }

 private:
  // Null where cuBLAS cannot start, as with a driver that is too old for it.
  Handle handle() {
    unsigned long long context = 0;
    if (!api_ || api_->context_id(nullptr, &context) != 0) return nullptr;
    const auto [entry, is_new] = handles_.try_emplace(context, nullptr);
    if (is_new) {
      // Making a handle allocates, which would end a graph's capture in any mode but the relaxed one.
      constexpr int kRelaxed = 2;
      int mode = kRelaxed;
      api_->exchange_capture_mode(&mode);
      if (api_->create(&entry->second) != 0) entry->second = nullptr;
      api_->exchange_capture_mode(&mode);
    }
    return entry->second;
  }

  const std::optional<Api> api_ = load_api();
  std::mutex mutex_;
  std::map<unsigned long long, Handle> handles_;
};

// cuBLAS is column-major, so it is asked for transpose(d) = transpose(b) @ transpose(a).
template <typename Real>
int multiply(Gemm<Real> gemm, Handle handle, const GatherProblem& problem) {
  const Real one = 1, zero = 0;
  return gemm(handle, 0, 0, problem.n, problem.m, problem.k, &one, problem.b, problem.n, problem.a.data,
              problem.a.pitch, &zero, problem.d.data, problem.d.pitch);
}

// As `cudaDataType` numbers them.
int type_number(DType dtype) {
  return dtype == DType::f32 ? 0 : dtype == DType::f64 ? 1 : dtype == DType::f16 ? 2 : 14;
}

}  // namespace

bool has_cublas() { return Cublas::instance().is_usable(); }

void cublas_gemm(const GatherProblem& problem, DType dtype, void* workspace, int64_t workspace_bytes, void* stream) {
  Cublas::instance().queue(stream, workspace, workspace_bytes, [&](const Api& api, Handle handle) {
    return dtype == DType::f64 ? multiply(api.dgemm, handle, problem) : multiply(api.sgemm, handle, problem);
  });
}

void cublas_products(const DenseProducts& products, bool allows_tf32, void* workspace, int64_t workspace_bytes,
                     void* stream) {
  constexpr int kFp32 = 68, kFp64 = 70, kTf32 = 77, kDefaultAlgorithm = -1;  // From cublas_api.h.
  const DenseProducts::Matrices &a = products.a, &b = products.b, &d = products.d;
  const int type = type_number(products.dtype);
  const auto queue = [&](auto one, int arithmetic) {
    const decltype(one) beta = products.adds ? 1 : 0;
    Cublas::instance().queue(stream, workspace, workspace_bytes, [&](const Api& api, Handle handle) {
      return api.batched_gemm(handle, b.is_transposed ? 1 : 0, a.is_transposed ? 1 : 0, products.n, products.m,
                              products.k, &one, b.data, type, b.pitch, b.stride, a.data, type, a.pitch, a.stride, &beta,
                              d.data, type_number(products.result_dtype), d.pitch, d.stride, products.count, arithmetic,
                              kDefaultAlgorithm);
    });
  };
  if (products.dtype == DType::f64) return queue(1.0, kFp64);
  queue(1.0F, products.dtype == DType::f32 && allows_tf32 ? kTf32 : kFp32);
}

}  // namespace fatops::detail::convolution
