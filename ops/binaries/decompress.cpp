#include "binaries/decompress.h"

#include <dlfcn.h>

namespace fatops::detail {
namespace {

template <typename Function>
Function* load(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
  return handle == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(handle, name));
}

bool unpack_lz4(Bytes packed, std::string& out) {
  static auto* const unpack = load<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe");
  const int size = static_cast<int>(out.size());
  return unpack != nullptr && unpack(packed.data, out.data(), static_cast<int>(packed.size), size) == size;
}

bool unpack_zstd(Bytes packed, std::string& out) {
  static auto* const unpack = load<size_t(void*, size_t, const void*, size_t)>("libzstd.so.1", "ZSTD_decompress");
  return unpack != nullptr && unpack(out.data(), out.size(), packed.data, packed.size) == out.size();
}

}  // namespace

std::optional<std::string> decompress(Codec codec, Bytes packed, size_t size) {
  std::string out(size, '\0');
  if (!(codec == Codec::lz4 ? unpack_lz4(packed, out) : unpack_zstd(packed, out))) return std::nullopt;
  return out;
}

}  // namespace fatops::detail
