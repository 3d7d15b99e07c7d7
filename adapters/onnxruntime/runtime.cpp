#include "runtime.h"

#include <algorithm>
#include <iterator>
#include <memory>

namespace fatops::adapters {
namespace {

const OrtMemoryInfo* memory_of(const Api& api, const OrtValue* tensor) {
  const OrtMemoryInfo* memory = nullptr;
  api.check(api->GetTensorMemoryInfo(tensor, &memory));
  return memory;
}

bool is_gpu(const Api& api, const OrtMemoryInfo* memory) {
  OrtMemoryInfoDeviceType kind{};
  api->MemoryInfoGetDeviceType(memory, &kind);
  return kind == OrtMemoryInfoDeviceType_GPU;
}

}  // namespace

fatops_view view_of(const Api& api, const std::string& name, const OrtValue* tensor) {
  fatops_view view{};
  view.rank = -1;
  if (tensor == nullptr) return view;
  OrtTensorTypeAndShapeInfo* shape = nullptr;
  api.check(api->GetTensorTypeAndShape(tensor, &shape));
  const std::shared_ptr<OrtTensorTypeAndShapeInfo> owner(shape, api->ReleaseTensorTypeAndShapeInfo);

  ONNXTensorElementDataType type{};
  api.check(api->GetTensorElementType(shape, &type));
  const auto* found = std::find(std::begin(kTypes), std::end(kTypes), type);
  if (found == std::end(kTypes)) {
    throw std::invalid_argument(name + " must be floating-point, int32, int64 or uint8, got ONNX type " +
                                std::to_string(type));
  }
  view.dtype = static_cast<int32_t>(found - kTypes);

  size_t rank = 0;
  api.check(api->GetDimensionsCount(shape, &rank));
  if (rank > std::size(view.sizes)) {
    throw std::invalid_argument(name + " must have at most 8 axes, got " + std::to_string(rank));
  }
  view.rank = static_cast<int32_t>(rank);
  api.check(api->GetDimensions(shape, view.sizes, rank));
  int64_t stride = 1;
  for (size_t axis = rank; axis-- > 0; stride *= view.sizes[axis]) view.strides[axis] = stride;

  // The API has no getter for constant data at this version.
  api.check(api->GetTensorMutableData(const_cast<OrtValue*>(tensor), &view.data));
  const OrtMemoryInfo* memory = memory_of(api, tensor);
  if (is_gpu(api, memory)) {
    view.device.kind = FATOPS_CUDA;
    api.check(api->MemoryInfoGetId(memory, &view.device.index));
  }
  return view;
}

Run::Run(const Api& api, OrtKernelContext* call) : api_(api), call_(call) {
  api.check(api->KernelContext_GetInputCount(call, &input_count_));
  api.check(api->KernelContext_GetOutputCount(call, &output_count_));
  const OrtValue* first = nullptr;
  api.check(api->KernelContext_GetInput(call, 0, &first));
  memory_ = memory_of(api, first);
}

Run::~Run() {
  for (void* data : scratch_) allocator_->Free(allocator_, data);
  if (allocator_ != nullptr) api_->ReleaseAllocator(allocator_);
}

fatops_view Run::input(size_t index, const std::string& name) const {
  const OrtValue* tensor = nullptr;
  if (index < input_count_) api_.check(api_->KernelContext_GetInput(call_, index, &tensor));
  return view_of(api_, name, tensor);
}

fatops_view Run::output(size_t index, const std::string& name, const int64_t* sizes, int32_t rank) const {
  OrtValue* tensor = nullptr;
  if (index < output_count_ && rank >= 0) api_.check(api_->KernelContext_GetOutput(call_, index, sizes, rank, &tensor));
  return view_of(api_, name, tensor);
}

void* Run::stream() const {
  void* stream = nullptr;
  if (is_gpu(api_, memory_)) api_.check(api_->KernelContext_GetGPUComputeStream(call_, &stream));
  return stream;
}

void* Run::allocate(size_t bytes) noexcept try {
  scratch_.reserve(scratch_.size() + 1);
  if (allocator_ == nullptr) api_.check(api_->KernelContext_GetAllocator(call_, memory_, &allocator_));
  void* data = nullptr;
  api_.check(api_->KernelContext_GetScratchBuffer(call_, memory_, bytes, &data));
  return scratch_.emplace_back(data);
} catch (const std::exception&) {
  return nullptr;
}

}  // namespace fatops::adapters
