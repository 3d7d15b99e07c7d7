#include "sparse_network/supplies.h"

#include <cstring>
#include <utility>

#include "core/checks.h"
#include "core/gpu.h"
#include "core/layout.h"

namespace fatops::detail::network {

void throw_unless_ok(const Status& status) {
  if (status.ok()) return;
  const char* after_name = std::strstr(status.message, ": ");
  fail(status.code, after_name != nullptr ? after_name + 2 : status.message);
}

View some_rows(View view, int64_t first, int64_t count) {
  if (count > 0) view.data = static_cast<char*>(view.data) + first * view.strides[0] * size_of(view.dtype);
  view.sizes[0] = count;
  return view;
}

Supplies::Supplies(const char* function, Device device, const Allocator& allocator, const Context& context)
    : function_(function), device_(device), allocator_(allocator), context_(context) {
  if (allocator.allocate == nullptr) reject("allocator.allocate must be a function, got null");
  if (context.size_only) reject("context.size_only must be false, since the sizes depend on the data, got true");
  if (device.is_cuda()) {  // A GPU with no image is refused before anything is allocated on it.
    const DeviceScope scope(device);
    loaded_gpu(Operator::sparse_conv, device.index);
  }
}

View Supplies::array(DType dtype, const std::vector<int64_t>& sizes) const {
  View form = dense_view(nullptr, dtype, device_, sizes.data(), static_cast<int32_t>(sizes.size()));
  if (form.count() == 0) return form;
  form.data = allocator_.allocate(form, allocator_.state);
  if (form.data == nullptr) {
    fail(Code::out_of_memory, "the allocator has no room for ", form.count() * size_of(dtype), " bytes on ", device_);
  }
  if (!is_aligned(form.data, 16)) reject("the allocator must align to 16 bytes, got an address that is not");
  return form;
}

void Supplies::reserve_pool(int64_t bytes) {
  pool_ = array(DType::u8, {bytes + kBlockAlignment});
  const auto address = reinterpret_cast<uintptr_t>(pool_.data);
  pool_ = some_rows(pool_, static_cast<int64_t>(-address % kBlockAlignment), bytes / kBlockAlignment * kBlockAlignment);
}

View Supplies::temporary(DType dtype, const std::vector<int64_t>& sizes) {
  View form = dense_view(nullptr, dtype, device_, sizes.data(), static_cast<int32_t>(sizes.size()));
  const int64_t bytes = round_up(form.count() * size_of(dtype), kBlockAlignment);
  if (bytes == 0 || bytes > pool_.count() - pool_used_) return array(dtype, sizes);
  form.data = some_rows(pool_, std::exchange(pool_used_, pool_used_ + bytes), bytes).data;
  return form;
}

}  // namespace fatops::detail::network
