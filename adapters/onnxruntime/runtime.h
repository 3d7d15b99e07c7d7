// ONNX Runtime's C API, in the terms of fatops' own.
#pragma once

#include <onnxruntime_c_api.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "fatops/c.h"

namespace fatops::adapters {

// In the order of `fatops_dtype`.
constexpr ONNXTensorElementDataType kTypes[] = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8};

// Every call of ONNX Runtime, with its failures as exceptions.
class Api {
 public:
  explicit Api(const OrtApi* table) : table_(table) {}

  const OrtApi* operator->() const { return table_; }

  void check(OrtStatus* status) const {
    if (status == nullptr) return;
    const std::string message = table_->GetErrorMessage(status);
    table_->ReleaseStatus(status);
    throw std::runtime_error(message);
  }

  bool succeeds(OrtStatus* status) const {
    if (status != nullptr) table_->ReleaseStatus(status);
    return status == nullptr;
  }

  // No exception may pass back into ONNX Runtime.
  template <class Work>
  OrtStatus* status_of(const Work& work) const noexcept {
    try {
      work();
      return nullptr;
    } catch (const std::invalid_argument& error) {
      return table_->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
    } catch (const std::exception& error) {
      return table_->CreateStatus(ORT_FAIL, error.what());
    }
  }

 private:
  const OrtApi* table_;
};

// Reads through a getter that gives the size when it has no buffer. Empty if there is nothing of that name and type.
template <class Item, class Getter, class Owner>
std::vector<Item> read_items(const Api& api, Getter getter, const Owner* owner, const char* name) {
  size_t size = 0;
  if (!api.succeeds(getter(owner, name, nullptr, &size))) return {};
  std::vector<Item> items(size);
  api.check(getter(owner, name, items.data(), &size));
  return items;
}

// An absent view for a null tensor.
fatops_view view_of(const Api& api, const std::string& name, const OrtValue* tensor);

// One run of a node. Its scratch memory comes from the provider's allocator, which reuses it only in the stream's
// order.
class Run {
 public:
  Run(const Api& api, OrtKernelContext* call);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  size_t output_count() const { return output_count_; }
  // Each is absent if the node leaves it out.
  fatops_view input(size_t index, const std::string& name) const;
  fatops_view output(size_t index, const std::string& name, const int64_t* sizes, int32_t rank) const;

  // Of the first input's device; null for the CPU.
  void* stream() const;
  // On the first input's device, until the run ends; null if there is no room.
  void* allocate(size_t bytes) noexcept;

 private:
  const Api& api_;
  OrtKernelContext* call_;
  size_t input_count_ = 0;
  size_t output_count_ = 0;
  const OrtMemoryInfo* memory_ = nullptr;
  OrtAllocator* allocator_ = nullptr;
  std::vector<void*> scratch_;
};

}  // namespace fatops::adapters
