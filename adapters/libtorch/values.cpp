#include "values.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <stdexcept>

namespace fatops::adapters {
namespace {

// In the order of `fatops_dtype`.
const std::array<int32_t, 7>& scalar_types() {
  static const std::array types{aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
                                aoti_torch_dtype_float64(), aoti_torch_dtype_int32(),    aoti_torch_dtype_int64(),
                                aoti_torch_dtype_uint8()};
  return types;
}

template <typename Result, typename Owner>
Result read(int32_t (*getter)(Owner*, Result*), Owner* owner) {
  Result result{};
  expect_success(getter(owner, &result), "read an argument");
  return result;
}

}  // namespace

void expect_success(int32_t error, const char* action) {
  if (error != 0) throw std::runtime_error(std::string("libtorch failed to ") + action + ", and has logged why");
}

std::optional<uint64_t> take_optional(uint64_t value) {
  const std::unique_ptr<uint64_t> inner(unpacked<uint64_t*>(value));
  return inner == nullptr ? std::nullopt : std::optional(*inner);
}

std::vector<uint64_t> take_list(uint64_t value) {
  const std::shared_ptr<StableListOpaque> list(unpacked<StableListOpaque*>(value), torch_delete_list);
  std::vector<uint64_t> items(read(torch_list_size, list.get()));
  for (size_t index = 0; index < items.size(); ++index)
    expect_success(torch_list_get_item(list.get(), index, &items[index]), "read a list");
  return items;
}

std::string take_string(uint64_t value) {
  const std::shared_ptr<StringOpaque> string(unpacked<StringOpaque*>(value), torch_delete_string);
  return read(torch_string_c_str, string.get());
}

Tensor take_tensor(uint64_t value) {
  Tensor tensor(unpacked<AtenTensorOpaque*>(value));
  if (tensor != nullptr && !read(aoti_torch_is_defined, tensor.get())) return nullptr;
  return tensor;
}

uint64_t give_tensor(Tensor tensor) {
  AtenTensorOpaque* handle = tensor.release();
  if (handle == nullptr) expect_success(aoti_torch_new_uninitialized_tensor(&handle), "make an undefined tensor");
  return reinterpret_cast<uintptr_t>(handle);
}

fatops_dtype dtype_of(const std::string& name, int32_t scalar_type) {
  const auto& types = scalar_types();
  const auto* found = std::find(types.begin(), types.end(), scalar_type);
  if (found != types.end()) return static_cast<fatops_dtype>(found - types.begin());
  throw std::invalid_argument(name + " must be floating-point, int32, int64 or uint8, got ScalarType " +
                              std::to_string(scalar_type));
}

fatops_view view_of(const std::string& name, const Tensor& tensor) {
  fatops_view view{};
  view.rank = -1;
  if (tensor == nullptr) return view;
  const int32_t device_type = read(aoti_torch_get_device_type, tensor.get());
  if (device_type == aoti_torch_device_type_cuda()) {
    view.device = {FATOPS_CUDA, read(aoti_torch_get_device_index, tensor.get())};
  } else if (device_type != aoti_torch_device_type_cpu()) {
    throw std::invalid_argument(name + " must be on the CPU or a CUDA GPU, got DeviceType " +
                                std::to_string(device_type));
  }
  const int64_t rank = read(aoti_torch_get_dim, tensor.get());
  if (rank > static_cast<int64_t>(std::size(view.sizes)))
    throw std::invalid_argument(name + " must have at most 8 axes, got " + std::to_string(rank));
  view.rank = static_cast<int32_t>(rank);
  view.dtype = dtype_of(name, read(aoti_torch_get_dtype, tensor.get()));
  view.data = read(aoti_torch_get_data_ptr, tensor.get());
  std::copy_n(read(aoti_torch_get_sizes, tensor.get()), rank, view.sizes);
  std::copy_n(read(aoti_torch_get_strides, tensor.get()), rank, view.strides);
  return view;
}

Tensor empty_like(const fatops_view& form) {
  const bool is_cuda = form.device.kind == FATOPS_CUDA;
  AtenTensorOpaque* tensor = nullptr;
  expect_success(aoti_torch_empty_strided(form.rank, form.sizes, form.strides, scalar_types()[form.dtype],
                                          is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
                                          form.device.index, &tensor),
                 "allocate a tensor");
  return Tensor(tensor);
}

Tensor viewed_as(const Tensor& tensor, const fatops_view& form) {
  AtenTensorOpaque* view = nullptr;
  expect_success(aoti_torch__reinterpret_tensor(tensor.get(), form.rank, form.sizes, form.strides, 0, &view),
                 "make a view");
  return Tensor(view);
}

// The interface cannot read `requires_grad`, but an alias has a history exactly when autograd recorded it.
bool wants_gradient(const Tensor& tensor) {
  if (tensor == nullptr || !aoti_torch_grad_mode_is_enabled()) return false;
  uint64_t stack = give_tensor(Tensor(read(aoti_torch_new_tensor_handle, tensor.get())));
  for (const char* name : {"aten::alias", "aten::is_leaf"})
    expect_success(torch_call_dispatcher(name, "", &stack, kTorchVersion), "call an operator");
  return !unpacked<bool>(stack);
}

}  // namespace fatops::adapters
