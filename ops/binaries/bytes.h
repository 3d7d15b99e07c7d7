// A span of untrusted bytes that refuses to be read beyond its end.
#pragma once

#include <cstring>
#include <string_view>

#include "base/error.h"

namespace fatops::detail {

struct Bytes {
  const char* data = nullptr;
  size_t size = 0;

  Bytes slice(size_t offset, size_t length) const {
    if (offset > size || length > size - offset) {
      reject("the file is cut short or corrupt: a header declares ", length, " bytes at offset ", offset, " of ", size);
    }
    return {data + offset, length};
  }

  Bytes from(size_t offset) const { return slice(offset, offset < size ? size - offset : 0); }

  template <typename T>
  T read(size_t offset) const {
    T value;
    std::memcpy(&value, slice(offset, sizeof(T)).data, sizeof(T));
    return value;
  }

  // Takes `length` bytes off the front.
  Bytes take(size_t length) {
    const Bytes front = slice(0, length);
    *this = from(length);
    return front;
  }

  std::string_view chars() const { return {data, size}; }
  bool starts_with(std::string_view prefix) const { return chars().substr(0, prefix.size()) == prefix; }
  bool contains(std::string_view part) const { return chars().find(part) != std::string_view::npos; }
};

}  // namespace fatops::detail
