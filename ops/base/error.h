// Failures travel as exceptions inside the library and become a Status at its boundary.
#pragma once

#include <new>
#include <string>
#include <type_traits>

#include "fatops/status.h"
#include "fatops/view.h"

namespace fatops::detail {

struct Error {
  Code code;
  std::string message;
};

inline std::string to_text(const std::string& text) { return text; }
std::string to_text(double value);
std::string to_text(DType dtype);
std::string to_text(Device device);
template <typename Integer, typename = std::enable_if_t<std::is_integral_v<Integer>>>
std::string to_text(Integer value) {
  return std::to_string(value);
}

template <typename... Parts>
std::string text(const Parts&... parts) {
  return (to_text(parts) + ...);
}

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(Code code, const Parts&... parts) {
  throw Error{code, text(parts...)};
}

template <typename... Parts>
[[noreturn, gnu::cold]] void reject(const Parts&... parts) {
  fail(Code::invalid_argument, parts...);
}

// Copies as much of `from` as fits, with its terminator.
void copy_text(const char* from, char* to, size_t capacity);

Status make_status(Code code, const char* function, const char* message);

// The body of every exported function. `body` returns a Status or nothing.
template <typename Body>
Status guarded(const char* function, Body&& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return {};
    } else {
      return body();
    }
  } catch (const Error& error) {
    // A missing image is the device's state, not this function's fault: every operator reports the same text.
    return make_status(error.code, error.code == Code::no_image ? "fatops" : function, error.message.c_str());
  } catch (const std::bad_alloc&) {
    return make_status(Code::out_of_memory, function, "out of host memory");
  } catch (const std::exception& error) {
    return make_status(Code::runtime_error, function, error.what());
  }
}

}  // namespace fatops::detail
