#include "sparse_network/statement.h"

#include <algorithm>
#include <charconv>

#include "core/checks.h"
#include "sparse_network/safetensors.h"

namespace fatops::detail::network {

std::vector<std::string_view> split(std::string_view text, char separator, size_t most, const char* what) {
  std::vector<std::string_view> pieces;
  for (size_t begin = 0; !text.empty() && begin <= text.size();) {
    if (pieces.size() == most) reject(what, " must number at most ", most, ", got more");
    const size_t end = std::min(text.find(separator, begin), text.size());
    pieces.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

int choose(const char* what, std::string_view word, std::initializer_list<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), word);
  if (found != choices.end()) return static_cast<int>(found - choices.begin());
  std::string list;
  for (const std::string_view choice : choices) list.append(list.empty() ? "" : ", ").append(choice);
  reject(what, " must be one of ", list, ", got ", quoted(word));
}

Statement::Statement(std::string_view line) {
  const std::vector<std::string_view> words = split(line, ' ', 16, "a line's words");
  if (words.size() < 2 || words[1].empty()) reject("a line must start with a kind and a name, got ", quoted(line));
  kind_ = words[0];
  name_ = words[1];
  for (size_t index = 2; index < words.size(); ++index) {
    const std::string_view word = words[index];
    const size_t sign = word.find('=');
    if (sign == word.npos || sign + 1 == word.size()) reject("an attribute must be key=value, got ", quoted(word));
    if (!attributes_.emplace(word.substr(0, sign), word.substr(sign + 1)).second)
      reject("an attribute must be given once, got a second ", quoted(word));
  }
}

std::string_view Statement::word(const char* key) {
  const auto found = attributes_.find(key);
  if (found == attributes_.end()) reject(key, " must be given, got none");
  const std::string_view value = found->second;
  attributes_.erase(found);
  return value;
}

std::vector<int64_t> Statement::integers(const char* key, int64_t lowest, int64_t highest) {
  std::vector<int64_t> values;
  if (!has(key)) return values;
  for (const std::string_view piece : split(word(key), ',', 1 << 20, key)) {
    const auto [after, error] = std::from_chars(piece.data(), piece.data() + piece.size(), values.emplace_back());
    if (error != std::errc() || after != piece.data() + piece.size()) {
      reject(key, " must be integers, got ", quoted(piece));
    }
    expect_in_range(key, values.back(), lowest, highest);
  }
  return values;
}

std::vector<int64_t> Statement::integers(const char* key, int64_t lowest, int64_t highest, int64_t count,
                                         bool is_required) {
  std::vector<int64_t> values = integers(key, lowest, highest);
  if (static_cast<int64_t>(values.size()) != count && (is_required || !values.empty()))
    reject(key, " must have ", count, " integers, got ", values.size());
  return values;
}

void Statement::finish() const {
  if (!attributes_.empty())
    reject("each attribute must be one that ", quoted(kind_), " has, got ", quoted(attributes_.begin()->first));
}

}  // namespace fatops::detail::network
