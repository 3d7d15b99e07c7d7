// Reading a safetensors file that nobody vouches for: 8 bytes with the header's length, the header in JSON, and then
// the tensors end to end.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "fatops/network.h"

namespace fatops::detail::network {

// A piece of the file, fit to stand in a message.
std::string quoted(std::string_view piece);

struct StoredTensor {
  DType dtype = DType::f32;
  std::vector<int64_t> shape;
  int64_t offset = 0;  // From the start of the file.
  int64_t bytes = 0;
};

// By its name in safetensors, such as "F16".
DType dtype_named(std::string_view name);

class SafetensorsFile {
 public:
  // Reads and checks the header, and nothing else.
  explicit SafetensorsFile(const NetworkFile& source);

  // Empty if there is no such entry.
  std::string_view metadata(const std::string& key) const;
  const StoredTensor& tensor(std::string_view name) const;
  void read(const StoredTensor& tensor, void* to) const { read(tensor.offset, tensor.bytes, to); }

 private:
  class Descriptor {
   public:
    explicit Descriptor(const char* path);
    ~Descriptor();
    Descriptor(const Descriptor&) = delete;
    Descriptor& operator=(const Descriptor&) = delete;
    int get() const { return number_; }

   private:
    int number_ = -1;
  };

  int64_t measure(const NetworkFile& source) const;
  void read(int64_t offset, int64_t bytes, void* to) const;
  void parse_header(std::string_view header, int64_t first_data_byte);
  void expect_tensors_to_fill(int64_t begin, int64_t end) const;

  Descriptor descriptor_;
  const char* memory_;
  std::map<std::string, std::string> metadata_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

}  // namespace fatops::detail::network
