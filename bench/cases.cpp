#include "cases.h"

#include <nlohmann/json.hpp>

namespace fatops::bench {
namespace {

using nlohmann::json;

/// An object with the contents of each file under its name.
constexpr const char* kFiles =
#include "cases_json.inc"
    ;

/// The numbers in a number, a flag, a list or a list of lists.
std::vector<double> flattened(const json& value) {
  std::vector<double> numbers;
  for (const json& row : value) {
    for (const json& item : row) {
      if (item.is_boolean()) numbers.push_back(item.get<bool>() ? 1 : 0);
      if (item.is_number()) numbers.push_back(item.get<double>());
    }
  }
  return numbers;
}

}  // namespace

std::vector<Case> cases_of(const std::string& suite) {
  // "tf32" is left out: it is a switch of PyTorch's.
  const std::map<std::string, DType> dtypes = {
      {"fp32", DType::f32}, {"fp16", DType::f16}, {"bf16", DType::bf16}, {"int32", DType::i32}};
  json files = json::parse(kFiles);
  const json shared = files.at("shared");
  files.erase("shared");
  std::vector<json> families;
  for (const json& file : files) families.insert(families.end(), file.begin(), file.end());
  const std::string cloud = suite == "quick" ? "small_shell" : "shell";
  std::vector<Case> cases;
  for (const json& family : families) {
    for (const json& entry : family.at("cases")) {
      json parameters = family.at("defaults");
      parameters.update(entry);
      for (const char* key : {"filter", "up_filter", "down_filter"}) {
        if (parameters.contains(key)) parameters[key] = shared.at("filters").at(parameters[key].get<std::string>());
      }
      parameters["shell"] = shared.at("shells").at(cloud);

      Case item;
      item.family = family.at("family");
      item.passes = parameters.value("passes", std::vector<std::string>{"forward", "backward"});
      item.form = parameters.value("form", "");
      for (const auto& [key, value] : parameters.items()) item.numbers[key] = flattened(value);
      std::string stem = item.family.rfind("sparse_conv", 0) == 0 ? "sparse_conv/" + cloud : item.family;
      stem += "/" + entry.at("name").get<std::string>() + "/";
      for (const std::string& dtype : entry.value(suite, std::vector<std::string>{})) {
        if (dtypes.count(dtype) == 0) continue;
        item.name = stem + dtype;
        item.dtype = dtypes.at(dtype);
        cases.push_back(item);
      }
    }
  }
  return cases;
}

}  // namespace fatops::bench
