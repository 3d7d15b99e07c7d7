// What every function of the C API needs: conversions, and the thread's last error.
#pragma once

#include <cstring>

#include "base/error.h"
#include "fatops/c.h"

namespace fatops::detail {

static_assert(sizeof(fatops_view) == sizeof(View) && offsetof(fatops_view, rank) == offsetof(View, rank));
static_assert(FATOPS_UINT8 == static_cast<int>(DType::u8) && FATOPS_NO_IMAGE == static_cast<int>(Code::no_image));

inline View from_c(const fatops_view& view) {
  View result;
  std::memcpy(static_cast<void*>(&result), &view, sizeof(view));
  return result;
}

inline fatops_view to_c(const View& view) {
  fatops_view result;
  std::memcpy(&result, &view, sizeof(view));
  return result;
}

inline Device from_c(fatops_device device) { return {static_cast<Device::Kind>(device.kind), device.index}; }
inline fatops_device to_c(Device device) { return {static_cast<int32_t>(device.kind), device.index}; }

// Keeps a failure's message for `fatops_last_error`.
fatops_code to_c(const Status& status);

// The caller's struct at this library's size. Fields that the caller's version lacks are zero.
template <typename Struct>
Struct read_sized(const char* name, const Struct* given, size_t least_size) {
  if (given == nullptr) reject(name, " must point to a struct, got null");
  if (given->struct_size < least_size) {
    reject(name, "->struct_size must be the struct's sizeof, at least ", least_size, ", got ", given->struct_size);
  }
  Struct result{};
  std::memcpy(&result, given, given->struct_size < sizeof(Struct) ? given->struct_size : sizeof(Struct));
  return result;
}

// A null context stands for the defaults.
inline fatops_context read_context(const fatops_context* context) {
  return context == nullptr ? fatops_context{} : read_sized("context", context, sizeof(size_t));
}

inline Context from_c(const fatops_context& given) {
  Context context;
  context.stream = given.stream;
  context.threads = given.threads;
  context.deterministic = given.deterministic != 0;
  context.allow_tf32 = given.allow_tf32 != 0;
  return context;
}

}  // namespace fatops::detail
