// The values on the dispatcher's stack. Each is 64 bits, and a kernel owns what they point to.
#pragma once

#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fatops/c.h"
#include "stable_abi.h"

namespace fatops::adapters {

struct DeleteTensor {
  void operator()(AtenTensorOpaque* tensor) const { aoti_torch_delete_tensor_object(tensor); }
};
// Null stands for None.
using Tensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

void expect_success(int32_t error, const char* action);

// A number or a pointer lies in the low bytes.
template <typename T>
T unpacked(uint64_t value) {
  T result;
  std::memcpy(&result, &value, sizeof(T));  // NOLINT(bugprone-sizeof-expression): T may be a pointer.
  return result;
}

// Each of these frees what it reads.
std::optional<uint64_t> take_optional(uint64_t value);
std::vector<uint64_t> take_list(uint64_t value);
std::string take_string(uint64_t value);
Tensor take_tensor(uint64_t value);

// Hands `tensor` to the stack, as an undefined tensor if it is null.
uint64_t give_tensor(Tensor tensor);

fatops_dtype dtype_of(const std::string& name, int32_t scalar_type);
fatops_view view_of(const std::string& name, const Tensor& tensor);

// With the dtype, device, sizes and strides of `form`.
Tensor empty_like(const fatops_view& form);
// The same memory with the sizes and strides of `form`.
Tensor viewed_as(const Tensor& tensor, const fatops_view& form);

// Whether autograd would record an operation on it now.
bool wants_gradient(const Tensor& tensor);

}  // namespace fatops::adapters
