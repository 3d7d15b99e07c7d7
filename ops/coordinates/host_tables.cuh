// The host's small tables, on their way to a kernel. They travel as its parameters: unlike a copy from pageable memory,
// those can be captured in a graph.
#pragma once

#include <algorithm>
#include <vector>

#include "core/cuda/launch.cuh"

namespace fatops::detail::coordinates {

// A 3 x 3 x 3 kernel's displacements fit. More take launches of their own.
struct Parcel {
  static constexpr int kCapacity = 96;

  int64_t values[kCapacity];
  int count;
  const int64_t* uploaded;  // Null if `values` has them all.
};

// For the whole block. Returns the tables, end to end.
__device__ __forceinline__ const int64_t* unpack(const Parcel& parcel) {
  __shared__ int64_t values[Parcel::kCapacity];
  if (parcel.count == 0) return parcel.uploaded;
  if (block_thread() < parcel.count) values[threadIdx.x] = parcel.values[threadIdx.x];
  __syncthreads();
  return values;
}

class HostTables {
 public:
  // For values of 8 bytes. Returns where they begin among the tables, or -1 for null.
  template <typename T>
  int64_t add(const T* values, int64_t count) {
    static_assert(sizeof(T) == sizeof(int64_t));
    if (values == nullptr) return -1;
    values_.resize(values_.size() + count);
    memcpy(&values_[values_.size() - count], values, count * sizeof(T));
    return static_cast<int64_t>(values_.size()) - count;
  }

  // After the last `add`, and before `Call::start`.
  void reserve(Call& call);
  Parcel send(const Call& call) const;

 private:
  std::vector<int64_t> values_;
  int64_t* uploaded_ = nullptr;
};

}  // namespace fatops::detail::coordinates
