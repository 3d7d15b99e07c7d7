// Runs nodes through a stand-in OrtApi whose tensors are in host or device memory. tests/python/test_onnx_library.py
// has the real runtime, on the CPU only.
#include <gtest/gtest.h>
#include <onnxruntime_c_api.h>

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fatops/memory.h"
#include "network_file.h"

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base);

struct OrtStatus {
  std::string message;
};
struct OrtMemoryInfo {
  fatops::Device device;
};
struct OrtTensorTypeAndShapeInfo {
  ONNXTensorElementDataType type;
  std::vector<int64_t> sizes;
};
struct OrtValue {
  OrtTensorTypeAndShapeInfo shape;
  OrtMemoryInfo memory;
  std::shared_ptr<void> data;
};
struct OrtCustomOpDomain {
  std::vector<const OrtCustomOp*> ops;
};
struct OrtSessionOptions {
  std::vector<const OrtCustomOp*> ops;
};
struct OrtKernelInfo {
  OrtValue network;
};
struct OrtKernelContext {
  OrtMemoryInfo memory;
  std::vector<OrtValue> inputs;
  std::vector<OrtValue> outputs;  // With their types, until the node gives them a shape.
};

namespace {

constexpr auto kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr fatops::Device kHost = fatops::Device::cpu();
constexpr fatops::Device kGpu = fatops::Device::cuda();

struct Calls {
  int streams = 0, buffers = 0, allocators = 0;
  std::map<void*, std::shared_ptr<void>> scratch;
} calls;

std::shared_ptr<void> memory_on(fatops::Device device, size_t bytes) {
  void* data = nullptr;
  if (!fatops::allocate(device, bytes, &data).ok()) return nullptr;
  return {data, [device](void* own) { EXPECT_TRUE(fatops::release(device, own).ok()); }};
}

size_t count_of(const std::vector<int64_t>& sizes) {
  size_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

// The caller of the API releases it.
template <class Value>
Value* owned(Value value) {
  return new Value(std::move(value));
}

template <class Target, class Value>
OrtStatus* give(Target* target, const Value& value) {
  *target = value;
  return nullptr;
}

OrtApi stand_in() {
  OrtApi api{};
  api.CreateStatus = [](OrtErrorCode, const char* message) noexcept { return owned(OrtStatus{message}); };
  api.GetErrorMessage = [](const OrtStatus* status) noexcept { return status->message.c_str(); };
  api.ReleaseStatus = [](OrtStatus* status) { delete status; };
  const auto absent = [](auto...) noexcept { return owned(OrtStatus{"absent"}); };
  api.GetSessionConfigEntry = absent;
  api.KernelInfoGetAttribute_int64 = absent;
  api.KernelInfoGetAttribute_float = absent;
  api.KernelInfoGetAttribute_string = absent;
  api.KernelInfoGetAttributeArray_int64 = absent;
  api.KernelInfoGetAttributeArray_float = absent;

  api.CreateCustomOpDomain = [](auto, auto out) noexcept { return give(out, owned(OrtCustomOpDomain{})); };
  api.CustomOpDomain_Add = [](auto domain, auto op) noexcept { return give(&domain->ops.emplace_back(), op); };
  api.AddCustomOpDomain = [](auto options, auto domain) noexcept -> OrtStatus* {
    options->ops.insert(options->ops.end(), domain->ops.begin(), domain->ops.end());
    return nullptr;
  };
  api.GetAllocatorWithDefaultOptions = [](auto out) noexcept { return give(out, nullptr); };
  api.KernelInfoGetAttribute_tensor = [](auto info, auto, auto, auto out) noexcept {
    return give(out, owned(info->network));
  };
  api.ReleaseValue = [](auto tensor) { delete tensor; };

  api.GetTensorTypeAndShape = [](auto tensor, auto out) noexcept { return give(out, owned(tensor->shape)); };
  api.ReleaseTensorTypeAndShapeInfo = [](auto shape) { delete shape; };
  api.GetTensorElementType = [](auto shape, auto out) noexcept { return give(out, shape->type); };
  api.GetDimensionsCount = [](auto shape, auto out) noexcept { return give(out, shape->sizes.size()); };
  api.GetDimensions = [](auto shape, auto out, size_t rank) noexcept -> OrtStatus* {
    std::copy_n(shape->sizes.begin(), rank, out);
    return nullptr;
  };
  api.GetTensorMutableData = [](auto tensor, auto out) noexcept { return give(out, tensor->data.get()); };
  api.GetTensorMemoryInfo = [](auto tensor, auto out) noexcept { return give(out, &tensor->memory); };
  api.MemoryInfoGetId = [](auto memory, auto out) noexcept { return give(out, memory->device.index); };
  api.MemoryInfoGetDeviceType = [](auto memory, auto out) noexcept {
    *out = memory->device == kHost ? OrtMemoryInfoDeviceType_CPU : OrtMemoryInfoDeviceType_GPU;
  };

  api.KernelContext_GetInputCount = [](auto call, auto out) noexcept { return give(out, call->inputs.size()); };
  api.KernelContext_GetOutputCount = [](auto call, auto out) noexcept { return give(out, call->outputs.size()); };
  api.KernelContext_GetInput = [](auto call, size_t index, auto out) noexcept {
    return give(out, &call->inputs[index]);
  };
  api.KernelContext_GetOutput = [](auto call, size_t index, auto sizes, size_t rank, auto out) noexcept {
    OrtValue& output = call->outputs.at(index);
    output.shape.sizes.assign(sizes, sizes + rank);
    output.data = memory_on(call->memory.device, count_of(output.shape.sizes) * 4);
    return give(out, &output);
  };
  api.KernelContext_GetGPUComputeStream = [](auto, auto out) noexcept {
    ++calls.streams;
    return give(out, nullptr);
  };
  api.KernelContext_GetScratchBuffer = [](auto, auto memory, size_t bytes, auto out) noexcept {
    const std::shared_ptr<void> data = memory_on(memory->device, bytes);
    ++calls.buffers;
    calls.scratch[data.get()] = data;
    return give(out, data.get());
  };
  api.KernelContext_GetAllocator = [](auto, auto, auto out) noexcept {
    static OrtAllocator allocator{};
    allocator.Free = [](OrtAllocator*, void* data) { EXPECT_EQ(calls.scratch.erase(data), 1U); };
    ++calls.allocators;
    return give(out, &allocator);
  };
  api.ReleaseAllocator = [](auto) { --calls.allocators; };
  return api;
}

struct Input {
  ONNXTensorElementDataType type;
  std::vector<int64_t> sizes;
  const void* values;
};

class Providers : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    calls = {};
    device_ = GetParam() == "CUDA" ? kGpu : kHost;
    if (memory_on(device_, 1) == nullptr) GTEST_SKIP() << "no GPU";
    static const OrtApi api = stand_in();
    const OrtApiBase base{[](uint32_t) noexcept { return &api; }, nullptr};
    ASSERT_EQ(RegisterCustomOps(&options_, &base), nullptr);
  }

  // Places each input where the operator asks for it, as the runtime does. A failure leaves its message in `error_`.
  std::vector<float> run(const std::string& name, const std::vector<Input>& inputs) {
    const auto& ops = options_.ops;
    const OrtCustomOp* op =
        ops.at(std::find_if(ops.begin(), ops.end(),
                            [&](const OrtCustomOp* each) {
                              return each->GetName(each) == name &&
                                     (each->GetInputType(each, 0) == kFloat || name == "SparseNetwork") &&
                                     each->GetExecutionProviderType(each) == GetParam() + "ExecutionProvider";
                            }) -
               ops.begin());
    OrtKernelContext call{{device_}, {}, {}};
    for (const ONNXTensorElementDataType type : output_types_) call.outputs.push_back({{type, {}}, {device_}, nullptr});
    for (const Input& input : inputs) {
      const bool on_host = op->GetInputMemoryType(op, call.inputs.size()) == OrtMemTypeCPUInput;
      const fatops::Device device = on_host ? kHost : device_;
      const size_t bytes = count_of(input.sizes) * 4;
      call.inputs.push_back({{input.type, input.sizes}, {device}, memory_on(device, bytes)});
      EXPECT_TRUE(fatops::copy_bytes(call.inputs.back().data.get(), device, input.values, kHost, bytes).ok());
    }
    void* kernel = nullptr;
    EXPECT_EQ(op->CreateKernelV2(op, nullptr, &info_, &kernel), nullptr);
    const std::unique_ptr<OrtStatus> status(op->KernelComputeV2(kernel, &call));
    op->KernelDestroy(kernel);
    if (status != nullptr) {
      error_ = status->message;
      return {};
    }
    outputs_ = call.outputs;
    return output<float>(0);
  }

  template <typename T>
  std::vector<T> output(size_t index) const {
    std::vector<T> values(count_of(outputs_.at(index).shape.sizes));
    EXPECT_TRUE(fatops::copy_bytes(values.data(), kHost, outputs_[index].data.get(), device_, values.size() * 4).ok());
    return values;
  }

  // One query, halfway between the two pixels of one level.
  std::vector<float> attend(int32_t width) {
    const float value[] = {1, 10, 3, 30}, location[] = {0.5, 0.5}, weight[] = {2};
    const int32_t shapes[] = {1, width};
    return run("deform_attn", {{kFloat, {1, 2, 1, 2}, value},
                               {kFloat, {1, 1, 1, 1, 1, 2}, location},
                               {kFloat, {1, 1, 1, 1, 1}, weight},
                               {kInt32, {1, 2}, shapes}});
  }

  fatops::Device device_;
  OrtSessionOptions options_;
  OrtKernelInfo info_;
  std::vector<ONNXTensorElementDataType> output_types_{kFloat};
  std::vector<OrtValue> outputs_;
  std::string error_;
};

TEST_P(Providers, ANodeRunsOnTheProvidersMemoryAndAsksForItsStream) {
  EXPECT_EQ(attend(2), (std::vector<float>{4, 40})) << error_;
  EXPECT_EQ(calls.streams, device_ == kHost ? 0 : 1);
}

TEST_P(Providers, ATableStaysOnTheHostWhereItIsChecked) {
  EXPECT_TRUE(attend(3).empty());
  EXPECT_NE(error_.find("spatial_shapes"), std::string::npos) << error_;
}

TEST_P(Providers, WorkspaceComesFromTheProviderAndGoesBack) {
  // Every pixel lands on the first, and so hits all four.
  const float flow[] = {0, -1, 0, -1, 0, 0, -1, -1};
  EXPECT_EQ(run("flow_projection", {{kFloat, {1, 2, 2, 2}, flow}}), std::vector<float>(8, 0.5)) << error_;
  EXPECT_EQ(calls.buffers > 0, device_ == kGpu);  // The CPU kernel needs none.
  EXPECT_TRUE(calls.scratch.empty());
  EXPECT_EQ(calls.allocators, 0);
}

TEST_P(Providers, ARecordedNetworkGivesItsRowsAndADenseResult) {
  const float weight[] = {1, 10};
  fatops::tests::NetworkWriter writer;
  writer.add("w", fatops::DType::f32, {2, 1, 1}, weight);
  const auto file = std::make_shared<std::string>(
      writer.file("input x dimension=1 channels=1 coordinates=I32\nmap fine source=points\nfirsts f rows=fine\n"
                  "pointwise v rows=fine channels=1 program=load:x@f dtype=F32\nmap coarse source=fine cell=2\n"
                  "neighbors n rows=coarse among=fine displacements=0,1\nconvolve y input=v neighbors=n weight=w\n"
                  "dense d input=y sizes=1,3 origin=0 step=2 shape=1,1,3\noutput y\noutput d"));
  const auto bytes = static_cast<int64_t>(file->size());
  info_.network = {{ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8, {bytes}}, {kHost}, {file, file->data()}};
  output_types_ = {kFloat, kInt32, kFloat, kInt32};

  const float features[] = {1, 2, 3};
  const int32_t coordinates[] = {0, 0, 0, 1, 0, 5};
  EXPECT_EQ(run("SparseNetwork", {{kFloat, {3, 1}, features}, {kInt32, {3, 2}, coordinates}}),
            (std::vector<float>{21, 30}))
      << error_;
  EXPECT_EQ(output<int32_t>(1), (std::vector<int32_t>{0, 0, 0, 4}));
  EXPECT_EQ(output<float>(2), (std::vector<float>{21, 0, 30}));
  EXPECT_EQ(outputs_.at(3).shape.sizes, (std::vector<int64_t>{0, 2}));
  EXPECT_TRUE(calls.scratch.empty());
}

INSTANTIATE_TEST_SUITE_P(OnnxRuntime, Providers, testing::Values("CPU", "CUDA"),
                         [](const auto& info) { return info.param; });

}  // namespace
