// As much of JSON as a safetensors header uses: objects, strings, and arrays of whole numbers. The caller says what it
// expects next, so no input can make it recurse.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fatops::detail::network {

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : text_(text) {}

  // Calls `member(key)` for each one, which must read the value.
  template <typename Member>
  void object(const Member& member) {
    expect('{');
    if (accept('}')) return;
    do {
      const std::string key = string();
      expect(':');
      member(key);
    } while (accept(','));
    expect('}');
  }

  std::string string();
  // Up to `most` of them, none negative.
  std::vector<int64_t> integers(size_t most);
  void end();

 private:
  [[noreturn]] void refuse(const std::string& expected) const;
  void skip_space();
  bool accept(char wanted);
  void expect(char wanted);
  void append_escape(std::string& result);

  std::string_view text_;
  size_t position_ = 0;
};

}  // namespace fatops::detail::network
