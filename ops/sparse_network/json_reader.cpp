#include "sparse_network/json_reader.h"

#include <charconv>

#include "base/error.h"

namespace fatops::detail::network {

void JsonReader::refuse(const std::string& expected) const {
  reject("the file's header must be JSON with ", expected, " at byte ", position_, ", got ",
         position_ < text_.size() ? "something else" : "its end");
}

void JsonReader::skip_space() { position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size()); }

bool JsonReader::accept(char wanted) {
  skip_space();
  if (position_ == text_.size() || text_[position_] != wanted) return false;
  ++position_;
  return true;
}

void JsonReader::expect(char wanted) {
  if (!accept(wanted)) refuse({'\'', wanted, '\''});
}

void JsonReader::end() {
  skip_space();
  if (position_ != text_.size()) refuse("nothing more");
}

std::string JsonReader::string() {
  expect('"');
  std::string result;
  while (position_ < text_.size() && static_cast<unsigned char>(text_[position_]) >= ' ') {
    const char next = text_[position_++];
    if (next == '"') return result;
    next == '\\' ? append_escape(result) : result.push_back(next);
  }
  refuse("the end of a string");
}

void JsonReader::append_escape(std::string& result) {
  constexpr std::string_view kLetters = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
  const std::string_view rest = text_.substr(position_);
  if (const size_t letter = rest.empty() ? kLetters.npos : kLetters.find(rest[0]); letter != kLetters.npos) {
    result.push_back(kMeanings[letter]);
    ++position_;
    return;
  }
  unsigned unit = 0;
  if (rest.size() < 5 || rest[0] != 'u' || std::from_chars(&rest[1], &rest[1] + 4, unit, 16).ptr != &rest[1] + 4)
    refuse("an escape");
  // A network's own names are ASCII. Any other unit only has to stay distinct.
  unit < 0x80 ? result.push_back(static_cast<char>(unit)) : static_cast<void>(result.append("\\").append(rest, 0, 5));
  position_ += 5;
}

std::vector<int64_t> JsonReader::integers(size_t most) {
  std::vector<int64_t> values;
  expect('[');
  if (accept(']')) return values;
  do {
    skip_space();
    int64_t value = -1;
    const char* after = std::from_chars(text_.data() + position_, text_.data() + text_.size(), value).ptr;
    if (value < 0) refuse("a whole number from 0 to 2^63 - 1");
    position_ = after - text_.data();
    values.push_back(value);
  } while (values.size() < most && accept(','));
  expect(']');
  return values;
}

}  // namespace fatops::detail::network
