// One line of a network's graph:  kind name key=value key=value ...
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string_view>
#include <vector>

namespace fatops::detail::network {

// The pieces of `text` between separators. There is none in an empty text, and there must be at most `most`.
std::vector<std::string_view> split(std::string_view text, char separator, size_t most, const char* what);

// The position of `word` among `choices`.
int choose(const char* what, std::string_view word, std::initializer_list<std::string_view> choices);

// Each attribute can be taken once, and `finish` refuses those that nobody took.
class Statement {
 public:
  explicit Statement(std::string_view line);

  std::string_view kind() const { return kind_; }
  std::string_view name() const { return name_; }

  bool has(const char* key) const { return attributes_.count(key) > 0; }
  std::string_view word(const char* key);
  // With commas between them. Empty if the attribute is absent.
  std::vector<int64_t> integers(const char* key, int64_t lowest, int64_t highest);
  // The same, if there must be `count`, or none unless it `is_required`.
  std::vector<int64_t> integers(const char* key, int64_t lowest, int64_t highest, int64_t count, bool is_required);
  int64_t integer(const char* key, int64_t lowest, int64_t highest) {
    return integers(key, lowest, highest, 1, true)[0];
  }
  bool flag(const char* key) { return has(key) && integer(key, 0, 1) == 1; }
  // The first of `choices` is the default.
  template <typename Enum>
  Enum choice(const char* key, std::initializer_list<std::string_view> choices) {
    return static_cast<Enum>(has(key) ? choose(key, word(key), choices) : 0);
  }

  void finish() const;

 private:
  std::string_view kind_;
  std::string_view name_;
  std::map<std::string_view, std::string_view> attributes_;
};

}  // namespace fatops::detail::network
