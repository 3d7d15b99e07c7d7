// Runs the models that export.py wrote in ONNX Runtime, on fatops' kernels and with no Python, and compares their
// results with those that PyTorch got.
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

namespace {

constexpr double kTolerance = 1e-5;

// A tensor is its dtype, its rank, its sizes and its elements, as text.
Ort::Value read_tensor(std::istream& file) {
  std::string dtype;
  size_t rank = 0;
  if (!(file >> dtype >> rank) || rank > 8) throw std::runtime_error("a tensor must start with its dtype and rank");
  std::vector<int64_t> sizes(rank);
  for (int64_t& size : sizes) file >> size;
  const auto read = [&](auto zero) {
    using T = decltype(zero);
    Ort::Value tensor = Ort::Value::CreateTensor<T>(Ort::AllocatorWithDefaultOptions(), sizes.data(), rank);
    std::for_each_n(tensor.GetTensorMutableData<T>(), tensor.GetTensorTypeAndShapeInfo().GetElementCount(),
                    [&](T& element) { file >> element; });
    if (!file) throw std::runtime_error("a tensor must have as many numbers as its sizes say");
    return tensor;
  };
  return dtype == "int32" ? read(int32_t{}) : read(float{});
}

double relative_error(const Ort::Value& actual, const Ort::Value& expected) {
  const auto form = expected.GetTensorTypeAndShapeInfo();
  if (actual.GetTensorTypeAndShapeInfo().GetShape() != form.GetShape()) return HUGE_VAL;
  double difference = 0, size = 0;
  for (size_t index = 0; index < form.GetElementCount(); ++index) {
    const double wanted = expected.GetTensorData<float>()[index];
    difference = std::hypot(difference, actual.GetTensorData<float>()[index] - wanted);
    size = std::hypot(size, wanted);
  }
  return difference / size;
}

// `path`.check has the model's inputs, and then PyTorch's first result for them.
bool agrees_with_pytorch(const Ort::Env& environment, const std::string& path) {
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(FATOPS_ONNXRUNTIME_LIBRARY);
  Ort::Session session(environment, path.c_str(), options);

  std::ifstream file(path + ".check");
  if (!file) throw std::runtime_error("cannot read " + path + ".check");
  const Ort::AllocatorWithDefaultOptions allocator;
  Ort::IoBinding binding(session);
  for (size_t index = 0; index < session.GetInputCount(); ++index)
    binding.BindInput(session.GetInputNameAllocated(index, allocator).get(), read_tensor(file));
  binding.BindOutput(session.GetOutputNameAllocated(0, allocator).get(), allocator.GetInfo());
  session.Run(Ort::RunOptions(), binding);

  const double error = relative_error(binding.GetOutputValues().at(0), read_tensor(file));
  std::printf("%-5s  error %.1e  %s\n", error <= kTolerance ? "ok" : "WRONG", error, path.c_str());
  return error <= kTolerance;
}

}  // namespace

int main(int count, char** words) try {
  if (count < 2) {
    std::fprintf(stderr, "usage: run_onnx MODEL.onnx...\n");
    return 2;
  }
  const Ort::Env environment(ORT_LOGGING_LEVEL_ERROR);
  bool right = true;
  for (int i = 1; i < count; ++i) right = agrees_with_pytorch(environment, words[i]) && right;
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "run_onnx: %s\n", error.what());
  return 1;
}
