// Writes network files, for the tests, the list of launches and the fuzzer.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "fatops/network.h"

namespace fatops::tests {

inline std::string name_in_file(DType dtype) {
  constexpr const char* kNames[] = {"F16", "BF16", "F32", "F64", "I32", "I64", "U8"};
  return kNames[static_cast<int>(dtype)];
}

inline std::string comma_list(const std::vector<int64_t>& values) {
  std::string list;
  for (const int64_t value : values) list += (list.empty() ? "" : ",") + std::to_string(value);
  return list;
}

// With its length before it, and then `data`.
inline std::string safetensors(const std::string& header, const std::string& data = "") {
  std::string length(8, '\0');
  const uint64_t size = header.size();
  std::memcpy(length.data(), &size, sizeof(size));
  return length + header + data;
}

class NetworkWriter {
 public:
  // Null `elements` are zeros.
  void add(const std::string& name, DType dtype, const std::vector<int64_t>& shape, const void* elements = nullptr) {
    const auto begin = static_cast<int64_t>(data_.size());
    int64_t bytes = size_of(dtype);
    for (const int64_t size : shape) bytes *= size;
    elements == nullptr ? data_.append(bytes, '\0') : data_.append(static_cast<const char*>(elements), bytes);
    entries_ += ",\"" + name + R"(":{"dtype":")" + name_in_file(dtype) + R"(","shape":[)" + comma_list(shape) +
                R"(],"data_offsets":[)" + comma_list({begin, begin + bytes}) + "]}";
  }

  std::string file(const std::string& graph) const {
    std::string escaped;
    for (const char letter : graph) letter == '\n' ? escaped.append("\\n") : escaped.append(1, letter);
    return safetensors(R"({"__metadata__":{"format":"fatops.sparse.Network","version":"1","graph":")" + escaped +
                           "\"}" + entries_ + "}",
                       data_);
  }

 private:
  std::string entries_;
  std::string data_;
};

inline NetworkFile in_memory(const std::string& file) { return {nullptr, file.data(), file.size()}; }

struct SampleWeight {
  const char* name;
  std::vector<int64_t> shape;
};

// Those of `sample_graph`, in its dtype. It also needs "slope", which is float64 [1].
inline std::vector<SampleWeight> sample_weights() {
  return {{"w1", {7, 3, 8}},  {"b1", {8}},     {"w2", {7, 8, 8}}, {"w3", {8, 8, 16}},
          {"w4", {8, 16, 8}}, {"w5", {24, 5}}, {"b5", {5}}};
}

// A small U-Net with a line of every kind, for positions in -4 .. 3 and two batch items. Its outputs have a row for
// each point, a row for each batch item, and a dense shape.
inline std::string sample_graph(DType dtype) {
  const std::string cross = "displacements=0,0,-1,0,-1,0,-1,0,0,0,0,0,1,0,0,0,1,0,0,0,1";
  const std::string cube = "displacements=0,0,0,1,0,0,0,1,0,1,1,0,0,0,1,1,0,1,0,1,1,1,1,1";
  const std::string typed = " dtype=" + name_in_file(dtype);
  const std::string lines[] = {
      "input x dimension=3 channels=3 coordinates=I32",
      "map fine source=points",
      "map coarse source=fine cell=2,2,2",
      "map items source=fine cell=0,0,0 by_batch=1",
      "firsts first rows=fine",
      "neighbors same rows=fine among=fine " + cross,
      "neighbors down rows=coarse among=fine " + cube,
      "neighbors up rows=fine among=coarse reversed=1 " + cube,
      "cells item rows=fine among=items cell=0,0,0",
      "cells voxel rows=points among=fine cell=1,1,1",
      "pointwise a rows=fine channels=3 program=load:x@first" + typed,
      "convolve b input=a neighbors=same weight=w1 bias=b1 activation=relu",
      "convolve c input=b neighbors=same weight=w2 residual=b activation=leaky_relu slope=slope",
      "convolve d input=c neighbors=down weight=w3",
      "convolve e input=d neighbors=up weight=w4",
      "concatenate f inputs=e,c,c",
      "convolve g input=f weight=w5 bias=b5",
      "reduce h input=g links=item direction=scatter reduction=mean",
      "pointwise i rows=fine channels=5 program=load:g,subtract:h@item" + typed,
      "pointwise j rows=points channels=5 program=load:i@voxel" + typed,
      "columns k input=d first=9 count=3",
      "dense l input=k sizes=2,4,4,4 origin=-4,-4,-4 step=2,2,2 shape=2,3,64",
      "output j",
      "output h",
      "output l"};
  std::string graph;
  for (const std::string& line : lines) graph += (graph.empty() ? "" : "\n") + line;
  return graph;
}

// The weights of `sample_graph`, all 0.
inline NetworkWriter zero_weights(DType dtype) {
  NetworkWriter writer;
  for (const auto& [name, shape] : sample_weights()) writer.add(name, dtype, shape);
  writer.add("slope", DType::f64, {1});
  return writer;
}

}  // namespace fatops::tests
