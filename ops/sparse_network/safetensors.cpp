#include "sparse_network/safetensors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "core/checks.h"
#include "sparse_network/json_reader.h"

namespace fatops::detail::network {
namespace {

constexpr int64_t kMaxFileBytes = int64_t{16} << 30;
constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr int64_t kLengthBytes = 8;

std::string last_system_error() { return std::generic_category().message(errno); }

StoredTensor read_tensor(JsonReader& json, const std::string& name) {
  StoredTensor tensor;
  std::vector<int64_t> offsets;
  std::vector<std::string> keys;
  json.object([&](const std::string& key) {
    if (key == "dtype") {
      tensor.dtype = dtype_named(json.string());
    } else if (key == "shape") {
      tensor.shape = json.integers(kMaxRank);
    } else if (key == "data_offsets") {
      offsets = json.integers(2);
    } else {
      reject("tensor ", quoted(name), " must have only a dtype, a shape and data_offsets, got ", quoted(key));
    }
    if (std::count(keys.begin(), keys.end(), key) > 0)
      reject("tensor ", quoted(name), " must have one ", key, ", got two");
    keys.push_back(key);
  });
  if (keys.size() != 3 || offsets.size() != 2) {
    reject("tensor ", quoted(name), " must have a dtype, a shape and two data_offsets, got fewer");
  }
  const auto shape = [&] { return shape_text(tensor.shape.data(), static_cast<int>(tensor.shape.size())); };
  tensor.bytes = size_of(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(tensor.bytes, size, &tensor.bytes) || std::max(tensor.bytes, size) > kMaxFileBytes)
      reject("tensor ", quoted(name), " must have at most ", kMaxFileBytes, " bytes, got shape ", shape());
  }
  if (offsets[1] - offsets[0] != tensor.bytes || offsets[1] > kMaxFileBytes) {
    reject("tensor ", quoted(name), " of ", tensor.dtype, " ", shape(), " must span ", tensor.bytes,
           " bytes of the file, got data_offsets ", shape_text(offsets.data(), 2));
  }
  tensor.offset = offsets[0];
  return tensor;
}

}  // namespace

std::string quoted(std::string_view piece) {
  constexpr size_t kLongest = 60;
  std::string result(piece.substr(0, kLongest));
  std::replace_if(result.begin(), result.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return text("'", result, piece.size() > kLongest ? "...'" : "'");
}

DType dtype_named(std::string_view name) {
  constexpr std::string_view kNames[] = {"F16", "BF16", "F32", "F64", "I32", "I64", "U8"};  // In the order of DType.
  const auto* found = std::find(std::begin(kNames), std::end(kNames), name);
  if (found == std::end(kNames)) reject("a dtype must be F16, BF16, F32, F64, I32, I64 or U8, got ", quoted(name));
  return static_cast<DType>(found - kNames);
}

// Without O_NONBLOCK, opening a pipe would wait for a writer.
SafetensorsFile::Descriptor::Descriptor(const char* path) {
  if (path == nullptr) return;
  number_ = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (number_ < 0) reject("path must name a file that can be read, got ", quoted(path), ": ", last_system_error());
}

SafetensorsFile::Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

SafetensorsFile::SafetensorsFile(const NetworkFile& source)
    : descriptor_(source.path), memory_(static_cast<const char*>(source.data)) {
  const int64_t size = measure(source);
  expect_in_range("the file's size in bytes", size, kLengthBytes, kMaxFileBytes);
  uint64_t length = 0;
  read(0, kLengthBytes, &length);
  if (const auto most = static_cast<uint64_t>(std::min(size - kLengthBytes, kMaxHeaderBytes)); length > most) {
    reject("the file must be safetensors, with a header of at most ", most, " bytes, got a length of ", length);
  }
  std::string header(length, '\0');
  read(kLengthBytes, static_cast<int64_t>(length), header.data());
  const int64_t first_data_byte = kLengthBytes + static_cast<int64_t>(length);
  parse_header(header, first_data_byte);
  expect_tensors_to_fill(first_data_byte, size);
}

int64_t SafetensorsFile::measure(const NetworkFile& source) const {
  if (source.path == nullptr) {
    if (source.data == nullptr) reject("file must have a path or data, got neither");
    return static_cast<int64_t>(std::min<size_t>(source.bytes, INT64_MAX));
  }
  struct stat status = {};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    reject("path must name a regular file, got ", quoted(source.path));
  }
  return status.st_size;
}

void SafetensorsFile::read(int64_t offset, int64_t bytes, void* to) const {
  if (descriptor_.get() < 0) {
    std::copy_n(memory_ + offset, bytes, static_cast<char*>(to));
    return;
  }
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_.get(), static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0)
      fail(Code::runtime_error, "reading the file failed: ", count < 0 ? last_system_error() : "it shrank");
    done += count;
  }
}

void SafetensorsFile::parse_header(std::string_view header, int64_t first_data_byte) {
  JsonReader json(header);
  json.object([&](const std::string& name) {
    if (name == "__metadata__") {
      return json.object([&](const std::string& key) {
        if (!metadata_.emplace(key, json.string()).second)
          reject("the metadata must have one ", quoted(key), ", got two");
      });
    }
    StoredTensor tensor = read_tensor(json, name);
    tensor.offset += first_data_byte;
    if (!tensors_.emplace(name, std::move(tensor)).second) reject("the file must have one ", quoted(name), ", got two");
  });
  json.end();
}

// With neither gaps nor overlaps, the tensors cannot take more memory than the file has bytes.
void SafetensorsFile::expect_tensors_to_fill(int64_t begin, int64_t end) const {
  std::vector<std::pair<int64_t, int64_t>> spans;
  spans.reserve(tensors_.size());
  for (const auto& [name, tensor] : tensors_) spans.emplace_back(tensor.offset, tensor.bytes);
  std::sort(spans.begin(), spans.end());
  for (const auto& [offset, bytes] : spans) {
    if (offset != begin) reject("the tensors must lie end to end, so one must start at byte ", begin, ", got ", offset);
    begin += bytes;
  }
  if (begin != end) reject("the file must have the ", begin, " bytes that its header describes, got ", end);
}

std::string_view SafetensorsFile::metadata(const std::string& key) const {
  const auto found = metadata_.find(key);
  return found == metadata_.end() ? std::string_view() : found->second;
}

const StoredTensor& SafetensorsFile::tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) reject("a weight must be a tensor of the file, got ", quoted(name));
  return found->second;
}

}  // namespace fatops::detail::network
