// The cases of python/fatops/bench/cases/, without the JSON library, which is slow to compile.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "fatops/view.h"

namespace fatops::bench {

struct Case {
  std::string name;  ///< As in `fatops bench`, such as "deform_attn/encoder_local/fp32".
  std::string family;
  std::vector<std::string> passes;
  DType dtype = DType::f32;
  /// Numbers, flags and flattened lists. "filter" holds its taps, and "shell" the radii of a sparse case's cloud.
  std::map<std::string, std::vector<double>> numbers;
  std::string form;  ///< Of deformable attention.

  double number(const std::string& key) const { return numbers.at(key).at(0); }
  int32_t integer(const std::string& key) const { return static_cast<int32_t>(number(key)); }
  bool flag(const std::string& key) const { return numbers.count(key) != 0 && number(key) != 0; }
  std::vector<int64_t> integers(const std::string& key) const {
    return {numbers.at(key).begin(), numbers.at(key).end()};
  }
  /// (left, right, top, bottom), from the (before, after) that a case gives for both axes.
  std::vector<int64_t> padding() const {
    const std::vector<int64_t> axis = integers("padding");
    return {axis[0], axis[1], axis[0], axis[1]};
  }
};

/// The cases of `suite`: "gpu", "cpu" or "quick".
std::vector<Case> cases_of(const std::string& suite);

}  // namespace fatops::bench
