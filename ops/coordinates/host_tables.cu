#include "coordinates/host_tables.cuh"

namespace fatops::detail::coordinates {
namespace {

// Near the limit of a kernel's parameters.
struct Crate {
  static constexpr int kCapacity = 384;
  int64_t values[kCapacity];
};

__global__ void upload_kernel(const FATOPS_GRID_CONSTANT Crate crate, int64_t* to) {
  to[threadIdx.x] = crate.values[threadIdx.x];
}

}  // namespace

void HostTables::reserve(Call& call) {
  if (values_.size() > Parcel::kCapacity) uploaded_ = call.scratch<int64_t>(static_cast<int64_t>(values_.size()));
}

Parcel HostTables::send(const Call& call) const {
  Parcel parcel{{}, uploaded_ == nullptr ? static_cast<int>(values_.size()) : 0, uploaded_};
  std::copy_n(values_.begin(), parcel.count, parcel.values);
  for (size_t first = 0; uploaded_ != nullptr && first < values_.size(); first += Crate::kCapacity) {
    const auto count = static_cast<int>(lesser<size_t>(values_.size() - first, Crate::kCapacity));
    Crate crate{};
    std::copy_n(&values_[first], count, crate.values);
    launch(call, upload_kernel, {1, count}, crate, uploaded_ + first);
  }
  return parcel;
}

}  // namespace fatops::detail::coordinates
