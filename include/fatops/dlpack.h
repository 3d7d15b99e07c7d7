// DLPack tensors as views.
#pragma once

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <string>

#include "fatops/view.h"

namespace fatops {

/// The view of a `DLTensor`. A template, so that it works with whichever dlpack.h the caller has.
/// Throws `std::invalid_argument` for a device, type or rank that a view cannot describe.
template <typename DLTensor>
View from_dlpack(const DLTensor& tensor) {
  enum : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4 };
  enum : uint8_t { kCpu = 1, kCuda = 2, kPinned = 3, kManaged = 13 };
  struct Known {
    int code;
    DType dtype;
  };
  constexpr Known kKnown[] = {{kFloat, DType::f32}, {kFloat, DType::f16}, {kBfloat, DType::bf16}, {kFloat, DType::f64},
                              {kInt, DType::i32},   {kInt, DType::i64},   {kUInt, DType::u8}};

  const int place = static_cast<int>(tensor.device.device_type);
  if (place != kCpu && place != kCuda && place != kPinned && place != kManaged) {
    throw std::invalid_argument("must be on the CPU or a CUDA device, got DLPack device " + std::to_string(place));
  }
  if (tensor.ndim > kMaxRank) {
    throw std::invalid_argument("must have at most 8 axes, got " + std::to_string(tensor.ndim));
  }
  const Known* known = std::find_if(std::begin(kKnown), std::end(kKnown), [&](const Known& each) {
    return tensor.dtype.code == each.code && tensor.dtype.bits == 8 * size_of(each.dtype);
  });
  if (known == std::end(kKnown) || tensor.dtype.lanes != 1) {
    constexpr const char* kKinds[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    const std::string bits = std::to_string(tensor.dtype.bits);
    const bool has_name = tensor.dtype.code < std::size(kKinds) && tensor.dtype.lanes == 1;
    throw std::invalid_argument("must be float16, bfloat16, float32, float64, int32, int64 or uint8, got " +
                                (has_name ? kKinds[tensor.dtype.code] + bits
                                          : "DLPack type " + std::to_string(tensor.dtype.code) + " of " +
                                                std::to_string(tensor.dtype.lanes) + " x " + bits + " bits"));
  }
  View view;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.dtype = known->dtype;
  view.device = place == kCuda || place == kManaged ? Device::cuda(tensor.device.device_id) : Device::cpu();
  view.rank = tensor.ndim;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.sizes[axis] = tensor.shape[axis];
    view.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis]
                         : axis == view.rank - 1   ? 1
                                                   : view.strides[axis + 1] * view.sizes[axis + 1];
  }
  return view;
}

}  // namespace fatops
