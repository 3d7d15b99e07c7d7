#include "base/error.h"

#include <cstdio>

namespace fatops::detail {

std::string to_text(double value) {
  char buffer[32];
  std::snprintf(buffer, sizeof(buffer), "%g", value);
  return buffer;
}

std::string to_text(DType dtype) {
  switch (dtype) {
    case DType::f16: return "float16";
    case DType::bf16: return "bfloat16";
    case DType::f32: return "float32";
    case DType::f64: return "float64";
    case DType::i32: return "int32";
    case DType::i64: return "int64";
    case DType::u8: return "uint8";
  }
  return text("dtype number ", static_cast<int>(dtype));
}

std::string to_text(Device device) { return device.is_cuda() ? text("cuda:", device.index) : "cpu"; }

void copy_text(const char* from, char* to, size_t capacity) { std::snprintf(to, capacity, "%s", from); }

Status make_status(Code code, const char* function, const char* message) {
  Status status;
  status.code = code;
  std::snprintf(status.message, sizeof(status.message), "%s: %s", function, message);
  return status;
}

}  // namespace fatops::detail
