#include "core/cuda/launch.cuh"
#include "sparse_network/output_jobs.h"

namespace fatops::detail::network {
namespace {

constexpr int kThreads = 256;

template <typename Job>
__global__ void __launch_bounds__(kThreads) job_kernel(const FATOPS_GRID_CONSTANT Job job, int64_t count) {
  if (global_thread() < count) job(global_thread());
}

}  // namespace

template <typename Job>
void for_each_cuda(const Job& job, int64_t count, const Call& call) {
  launch(call, job_kernel<Job>, grid_for(count, kThreads), job, count);
}

template void for_each_cuda(const CheckDense&, int64_t, const Call&);
template void for_each_cuda(const ScatterDense&, int64_t, const Call&);
template void for_each_cuda(const WriteReport&, int64_t, const Call&);
template void for_each_cuda(const SealOutput&, int64_t, const Call&);

void clear_cuda(void* data, int64_t bytes, const Call& call) { fill_bytes(call, data, 0, bytes); }

}  // namespace fatops::detail::network
