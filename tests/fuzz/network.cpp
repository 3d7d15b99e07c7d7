// libFuzzer's entry into the network loader and, for a file that loads, the executor. `tests/fuzz/run_network` runs it.
#include <cstdlib>
#include <fstream>
#include <memory>

#include "../cpp/network_file.h"

namespace {

using namespace fatops;

void require_an_answer_or_a_refusal(const Status& status) {
  if (!status.ok() && status.code != Code::invalid_argument && status.code != Code::out_of_memory) std::abort();
}

// Blocks of exactly the size that is asked for, up to a total that keeps a frame short.
struct Memory {
  std::vector<std::unique_ptr<char[]>> blocks;
  int64_t left = 1 << 20;

  static void* allocate(const View& form, void* state) {
    auto& self = *static_cast<Memory*>(state);
    const int64_t bytes = form.count() * size_of(form.dtype);
    return (self.left -= bytes) < 0 ? nullptr : self.blocks.emplace_back(std::make_unique<char[]>(bytes)).get();
  }
};

void load_and_run(const std::string& file) {
  Network* network = nullptr;
  NetworkInfo info;
  require_an_answer_or_a_refusal(load_network(tests::in_memory(file), Device::cpu(), &network, &info, {}));
  if (network == nullptr) return;
  constexpr int64_t kPoints = 9, kCapacity = 5;
  std::vector<int32_t> coordinates(kPoints * (1 + info.dimension)), report(1 + info.maps);
  for (size_t index = 0; index < coordinates.size(); ++index)
    coordinates[index] = static_cast<int32_t>(index * index / 7 % 2);
  const std::vector<float> features(kPoints * info.channels, 1), positions(coordinates.begin(), coordinates.end());
  const bool takes_integers = info.coordinate_dtype == DType::i32;
  Frame frame{dense_view(features.data(), DType::f32, Device::cpu(), {kPoints, info.channels}),
              dense_view(takes_integers ? static_cast<const void*>(coordinates.data()) : positions.data(),
                         takes_integers ? DType::i32 : DType::f32, Device::cpu(), {kPoints, 1 + info.dimension}),
              dense_view(report.data(), DType::i32, Device::cpu(), {int64_t{1 + info.maps}})};
  Context context;
  context.threads = 1;
  for (const View& capacity : {View{}, dense_view(&kCapacity, DType::i64, Device::cpu(), {1})}) {
    frame.capacity = capacity;
    Memory memory;
    std::vector<NetworkOutput> outputs(info.outputs);
    require_an_answer_or_a_refusal(
        run_network(network, frame, outputs.data(), info.outputs, {Memory::allocate, &memory}, context));
  }
  require_an_answer_or_a_refusal(release_network(network));
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  const std::string graph = tests::sample_graph(DType::f32);
  std::ofstream("seeds/graph", std::ios::binary) << graph;
  std::ofstream("seeds/file", std::ios::binary) << tests::zero_weights(DType::f32).file(graph);
  std::ofstream("seeds/levels", std::ios::binary)
      << "input x dimension=1 channels=8 coordinates=F32\n"
         "map a source=points nearest_batch=1\n"
         "map b source=a displacements=0,-1,1 multiplier=3 cell=2 in_cells=1 bounds=2,9\n"
         "neighbors n rows=b among=a displacements=0 stride=2\n"
         "cells c rows=points among=a cell=1\n"
         "pointwise p rows=points channels=8 dtype=F16 program=load:x,power:b1,gelu fold=max\n"
         "reduce q input=p links=c direction=scatter reduction=max\n"
         "reduce r input=q links=n direction=gather\n"
         "output r";
  return 0;
}

// The input is a whole file, or a graph that a sound file is put round: few mutations leave a header whole.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const tests::NetworkWriter weights = tests::zero_weights(DType::f32);
  const std::string input(data, data + size);
  load_and_run(input.rfind("input", 0) == 0 ? weights.file(input) : input);
  return 0;
}
