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
  OrtCustomOpDomain* domain = nullptr;
};
struct OrtKernelInfo {};
struct OrtKernelContext {
  OrtMemoryInfo memory;
  std::vector<OrtValue> inputs;
  OrtValue output;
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
  api.AddCustomOpDomain = [](auto options, auto domain) noexcept { return give(&options->domain, domain); };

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
  api.KernelContext_GetOutputCount = [](auto, auto out) noexcept { return give(out, 1); };
  api.KernelContext_GetInput = [](auto call, size_t index, auto out) noexcept {
    return give(out, &call->inputs[index]);
  };
  api.KernelContext_GetOutput = [](auto call, size_t, auto sizes, size_t rank, auto out) noexcept {
    const std::vector<int64_t> shape(sizes, sizes + rank);
    call->output = {{kFloat, shape}, call->memory, memory_on(call->memory.device, count_of(shape) * sizeof(float))};
    return give(out, &call->output);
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
    const auto& ops = options_.domain->ops;
    const OrtCustomOp* op =
        ops.at(std::find_if(ops.begin(), ops.end(),
                            [&](const OrtCustomOp* each) {
                              return each->GetName(each) == name && each->GetInputType(each, 0) == kFloat &&
                                     each->GetExecutionProviderType(each) == GetParam() + "ExecutionProvider";
                            }) -
               ops.begin());
    OrtKernelContext call{{device_}, {}, {}};
    for (const Input& input : inputs) {
      const bool on_host = op->GetInputMemoryType(op, call.inputs.size()) == OrtMemTypeCPUInput;
      const fatops::Device device = on_host ? kHost : device_;
      const size_t bytes = count_of(input.sizes) * 4;
      call.inputs.push_back({{input.type, input.sizes}, {device}, memory_on(device, bytes)});
      EXPECT_TRUE(fatops::copy_bytes(call.inputs.back().data.get(), device, input.values, kHost, bytes).ok());
    }
    void* kernel = nullptr;
    const OrtKernelInfo info;
    EXPECT_EQ(op->CreateKernelV2(op, nullptr, &info, &kernel), nullptr);
    const std::unique_ptr<OrtStatus> status(op->KernelComputeV2(kernel, &call));
    op->KernelDestroy(kernel);
    if (status != nullptr) {
      error_ = status->message;
      return {};
    }
    std::vector<float> output(count_of(call.output.shape.sizes));
    EXPECT_TRUE(fatops::copy_bytes(output.data(), kHost, call.output.data.get(), device_, output.size() * 4).ok());
    return output;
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

INSTANTIATE_TEST_SUITE_P(OnnxRuntime, Providers, testing::Values("CPU", "CUDA"),
                         [](const auto& info) { return info.param; });

}  // namespace
