#include "core/frames.h"

#include "core/checks.h"
#include "core/layout.h"

namespace fatops::detail {
namespace {

bool serves_as_it_is(const View& view, DType dtype) {
  if (!view.present()) return true;
  View first = view;
  first.sizes[0] = 1;
  return view.dtype == dtype && is_contiguous(first);
}

Frames frames_of(const View& view) { return {any_floats(view), view.sizes[0] > 1 ? view.strides[0] : 0}; }

}  // namespace

FrameShape frame_shape(const char* name, const View& view, int64_t most_pixels) {
  Operand(name, view).floating().rank(4, "[N, C, H, W]");
  const auto& sizes = view.sizes;
  if (sizes[2] > kMaxFrameSide || sizes[3] > kMaxFrameSide) {
    reject(name, " must be at most ", kMaxFrameSide, " pixels high and wide, got shape ", shape_text(view));
  }
  if (sizes[0] > most_pixels / greater<int64_t>(sizes[2] * sizes[3], 1)) {
    reject(name, " must have at most ", most_pixels, " pixels over its batch, got shape ", shape_text(view));
  }
  if (sizes[1] > kMaxFramePixels) reject(name, " must have at most 2^30 channels, got shape ", shape_text(view));
  return {static_cast<int>(sizes[0]), static_cast<int>(sizes[2]), static_cast<int>(sizes[3])};
}

Frames input_frames(Call& call, const View& view, DType dtype) {
  return frames_of(serves_as_it_is(view, dtype) ? view : call.input(view, dtype));
}

Frames output_frames(Call& call, const View& view, DType dtype) {
  return frames_of(serves_as_it_is(view, dtype) ? view : call.output(view, dtype));
}

}  // namespace fatops::detail
