#include "core/description.h"

#include "core/layout.h"

namespace fatops::detail {

View Attribute::list() const {
  if (!is_given()) return {};
  const DType dtype = description_->type == FATOPS_REAL ? DType::f64 : DType::i64;
  return dense_view(value_.items, dtype, Device::cpu(), {static_cast<int64_t>(value_.count)});
}

View Attribute::rows(int64_t columns) const {
  const View items = list();
  if (!items.present()) return items;
  if (columns < 1 || items.sizes[0] % columns != 0) {
    reject(description_->name, " must hold rows of ", columns, " numbers, got ", items.sizes[0], " numbers");
  }
  return dense_view(items.data, items.dtype, items.device, {items.sizes[0] / columns, columns});
}

View result(const View& model, std::initializer_list<int64_t> sizes, DType dtype) {
  return dense_view(nullptr, dtype, model.device, sizes.begin(), static_cast<int32_t>(sizes.size()));
}

View result_like(const View& model) { return dense_view(nullptr, model.dtype, model.device, model.sizes, model.rank); }

bool is_channels_last(const View& view) {
  return view.rank == 4 && view.count() > 0 && !is_contiguous(view) &&
         same_strides(view, with_channels_last(view, true));
}

View with_channels_last(View image, bool wanted) {
  if (!wanted || image.rank != 4) return image;
  const View pixels = result(image, {image.sizes[0], image.sizes[2], image.sizes[3], image.sizes[1]});
  const int64_t strides[] = {pixels.strides[0], 1, pixels.strides[1], pixels.strides[2]};
  std::copy_n(strides, 4, image.strides);
  return image;
}

}  // namespace fatops::detail
