// The functions of PyTorch's stable C interface that this library calls, as of 2.10. Declaring them here lets every
// build have the library, with or without PyTorch. tests/release/test_libtorch.py compares them with PyTorch's headers.
#pragma once

#include <cstddef>
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming, bugprone-reserved-identifier): these are PyTorch's names.
extern "C" {

struct AtenTensorOpaque;
struct TorchLibraryOpaque;
struct StableListOpaque;
struct StringOpaque;

// Most return 0, or an error whose message libtorch has already logged.
int32_t aoti_torch_library_init_def(const char* space, const char* file, uint32_t line, TorchLibraryOpaque** library);
int32_t aoti_torch_library_def(TorchLibraryOpaque* library, const char* schema);
int32_t torch_library_impl(TorchLibraryOpaque* library, const char* name, void (*kernel)(uint64_t*, uint64_t, uint64_t),
                           uint64_t version);
int32_t torch_call_dispatcher(const char* name, const char* overload, uint64_t* stack, uint64_t version);
int32_t torch_get_num_threads(uint32_t* threads);
bool aoti_torch_grad_mode_is_enabled();
// Throws a c10::Error unless `condition` holds.
void aoti_torch_check(bool condition, const char* function, const char* file, uint32_t line, const char* message);

int32_t aoti_torch_device_type_cpu();
int32_t aoti_torch_device_type_cuda();
int32_t aoti_torch_dtype_float16();
int32_t aoti_torch_dtype_bfloat16();
int32_t aoti_torch_dtype_float32();
int32_t aoti_torch_dtype_float64();
int32_t aoti_torch_dtype_int32();
int32_t aoti_torch_dtype_int64();
int32_t aoti_torch_dtype_uint8();

int32_t aoti_torch_is_defined(AtenTensorOpaque* tensor, bool* is_defined);
int32_t aoti_torch_get_data_ptr(AtenTensorOpaque* tensor, void** data);
int32_t aoti_torch_get_dim(AtenTensorOpaque* tensor, int64_t* rank);
int32_t aoti_torch_get_sizes(AtenTensorOpaque* tensor, int64_t** sizes);
int32_t aoti_torch_get_strides(AtenTensorOpaque* tensor, int64_t** strides);
int32_t aoti_torch_get_dtype(AtenTensorOpaque* tensor, int32_t* dtype);
int32_t aoti_torch_get_device_type(AtenTensorOpaque* tensor, int32_t* type);
int32_t aoti_torch_get_device_index(AtenTensorOpaque* tensor, int32_t* index);
int32_t aoti_torch_new_uninitialized_tensor(AtenTensorOpaque** tensor);
int32_t aoti_torch_new_tensor_handle(AtenTensorOpaque* tensor, AtenTensorOpaque** another);
int32_t aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides, int32_t dtype,
                                 int32_t device_type, int32_t device_index, AtenTensorOpaque** tensor);
int32_t aoti_torch__reinterpret_tensor(AtenTensorOpaque* tensor, int64_t rank, const int64_t* sizes,
                                       const int64_t* strides, int64_t offset, AtenTensorOpaque** view);
int32_t aoti_torch_delete_tensor_object(AtenTensorOpaque* tensor);

int32_t torch_list_size(StableListOpaque* list, size_t* size);
int32_t torch_list_get_item(StableListOpaque* list, size_t index, uint64_t* item);
int32_t torch_delete_list(StableListOpaque* list);
int32_t torch_string_c_str(StringOpaque* string, const char** text);
int32_t torch_delete_string(StringOpaque* string);

// Only in libtorch_cuda.so, so it is looked up and never linked.
int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);
}
// NOLINTEND(readability-identifier-naming, bugprone-reserved-identifier)

namespace fatops::adapters {

// libtorch passes arguments as it did in this version, 2.10.
constexpr uint64_t kTorchVersion = 0x020a000000000000;

}  // namespace fatops::adapters
