// The GPU's backward kernels. They differ in how they sum the gradient of `value`, which is where the time goes.
#pragma once

#include "core/cuda/sort.cuh"
#include "deform_attn/lanes.cuh"

namespace fatops::detail::deform_attn {

// Gradients, with what the GPU kernels add to them.
struct Backward : Gradients {
  void* softmaxes;  // A Softmax for each item in the fused form.
  void* sums;       // `value`'s gradient in the accumulator type: `value` itself unless that is 16-bit.

  // All that the kernels with a level table write. The other results are computed from these.
  struct Result {
    void* data;
    int64_t bytes;
  };
  Result results[4];

  // What each such kernel does in place of its work if the table is wrong. For the whole grid.
  __device__ __forceinline__ void fail() const {
    pdl_wait();
#pragma unroll
    for (const Result& result : results) fill_with_nan(result.data, result.bytes);
  }

  template <typename Real>
  __device__ __forceinline__ Softmax<Real> softmax(const Problem& problem, const SampleId& id) const {
    return problem.references ? static_cast<const Softmax<Real>*>(softmaxes)[problem.item(id)] : Softmax<Real>{};
  }
};

// Small calls. Writes the samples' gradients and all of `backward.value`, which it sums in `backward.sums`.
void backward_at_once(const Problem& problem, const Backward& backward, const Call& call);

// Any call. Writes the samples' gradients, and adds every corner to `backward.sums` atomically if that is not null.
// The kernel before it must then be the one that zeroes them, which it overlaps.
void backward_by_query(const Problem& problem, const Backward& backward, const Call& call);

// Many queries. Writes the samples' gradients, and adds to the zeroed `backward.sums` once per cell and block.
// With a window, `backward.sums` may be null.
void backward_by_cell(const Problem& problem, const Backward& backward, const Call& call);

// Few queries. Writes all of `backward.value` with no atomics, repeatably if the call asks for that.
void value_gradient_by_owner(const Problem& problem, const Backward& backward, const Call& call);

// Any call. Writes all of `backward.value` repeatably, through a sort of the samples. Reserves its own workspace.
class ValueGradientBySort {
 public:
  ValueGradientBySort(const Problem& problem, Call& call);
  void run(const Problem& problem, const Backward& backward, const Call& call) const;

 private:
  int64_t planes_per_pass_;
  PairSort sort_;
  int32_t* sorted_samples_;
  int32_t* cell_starts_;
  void* records_;
};

}  // namespace fatops::detail::deform_attn
