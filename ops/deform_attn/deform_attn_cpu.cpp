// A task takes one head of one image, so its gradient has one owner and no atomics are needed.
#include "core/threads.h"
#include "deform_attn/batches.h"

namespace fatops::detail::deform_attn {
namespace {

// Vectors of channels that stay in registers while a batch is summed.
constexpr int kVectors = 4;

// A head's pixels are a whole pixel pitch apart, so they crowd into a few cache sets. With enough samples per pixel,
// a packed copy pays for itself.
bool packing_pays(const Problem& problem, int64_t queries) { return queries * problem.points >= problem.pixels; }

// Calls `body` with one head's pixels, as a packed copy if `packed` is given.
template <typename T, typename Body>
void with_plane(const Problem& problem, int64_t image, int head, Accumulator<T>* packed, const void* zeros,
                const Body& body) {
  using Real = Accumulator<T>;
  const T* pixels = static_cast<const T*>(problem.value) + problem.plane(image, head);
  const int64_t pitch = problem.pixel_pitch();
  if (packed == nullptr) return body(Plane<T>{pixels, pitch, static_cast<const T*>(zeros), false});
  for (int64_t pixel = 0; pixel < problem.pixels; ++pixel) {
    prefetch_pixel(pixels + (pixel + kBatch) * pitch, problem.channels);
    convert(pixels + pixel * pitch, packed + pixel * problem.channels, problem.channels);
  }
  body(Plane<Real>{packed, problem.channels, static_cast<const Real*>(zeros), true});
}

// Calls `body(vector count, first channel, channels left)` over a head: in blocks of kVectors whole vectors, then of
// two, then singly with a ragged end.
template <typename Real, typename Body>
FATOPS_INLINE void for_channel_blocks(int channels, const Body& body) {
  constexpr int kWidth = kLanes<Real>;
  int first = 0;
  for (; first + kVectors * kWidth <= channels; first += kVectors * kWidth) {
    body(std::integral_constant<int, kVectors>{}, first, std::integral_constant<int, kWidth>{});
  }
  for (; first + 2 * kWidth <= channels; first += 2 * kWidth) {
    body(std::integral_constant<int, 2>{}, first, std::integral_constant<int, kWidth>{});
  }
  for (; first < channels; first += kWidth) body(std::integral_constant<int, 1>{}, first, channels - first);
}

template <typename T>
void add_batch(const Problem& problem, const Batch<T>& batch, Accumulator<T>* sums) {
  using Real = Accumulator<T>;
  constexpr ptrdiff_t kWidth = kLanes<Real>;
  for_channel_blocks<Real>(problem.channels, [&](auto vectors, int first, auto available) {
    Vector<Real> rows[2][vectors] = {};  // Two chains, to hide the latency of the multiply-add.
    for (int index = 0; index < batch.count; ++index) {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const Vector<Real> share = splat(batch.shares[corner][index]);
        const T* pixel = batch.pixels[corner][index] + first;
        for (int v = 0; v < vectors; ++v) {
          rows[corner / 2][v] = multiply_add(share, load(pixel + v * kWidth, available), rows[corner / 2][v]);
        }
      }
    }
    for (int v = 0; v < vectors; ++v) {
      const Vector<Real> before = batch.first.point == 0 ? Vector<Real>{} : load(sums + first + v * kWidth);
      store(sums + first + v * kWidth, before + rows[0][v] + rows[1][v]);
    }
  });
}

template <typename T>
void forward(const Problem& problem, T* output, Call& call) {
  using Real = Accumulator<T>;
  const int64_t planes = problem.batch * problem.heads;
  const int64_t cuts = planes == 0 ? 1 : ceil_div<int64_t>(call.threads(), planes);
  const int64_t queries_per_task = greater<int64_t>(ceil_div<int64_t>(problem.queries, cuts), 1);
  const int64_t packed_size = packing_pays(problem, queries_per_task) ? int64_t{problem.pixels} * problem.channels : 0;
  const auto sums_size = round_up<int64_t>(problem.channels, 16);
  const int64_t per_worker = sums_size + round_up<int64_t>(packed_size, 16);
  Real* scratch = call.scratch<Real>(per_worker * lesser<int64_t>(call.threads(), planes * cuts));
  const Locator<Real> locator(problem, call);
  if (!call.start(packed_size > 0 ? "packed heads" : "heads in place")) return;
  locator.prepare();

  parallel_tasks(call.threads(), planes * cuts, [&](int64_t task, int worker) {
    const int64_t image = task / cuts / problem.heads;
    const auto head = static_cast<int>(task / cuts % problem.heads);
    const int64_t begin = image * problem.queries + task % cuts * queries_per_task;
    const int64_t end = lesser(begin + queries_per_task, (image + 1) * problem.queries);
    Real* sums = scratch + worker * per_worker;
    with_plane<T>(problem, image, head, packed_size > 0 ? sums + sums_size : nullptr, locator.zeros(), [&](auto plane) {
      locator.for_batches(plane, head, begin, end, [&](const auto& batch) {
        add_batch(problem, batch, sums);
        if (batch.first.point + batch.count < problem.points) return;
        convert(sums, output + problem.item(batch.first) * problem.channels, problem.channels);
      });
    });
  });
}

// Where one head's gradient of the value is summed. Corners off the map add to the spare row.
template <typename Real>
struct Sums {
  Real* data;  // Null if that gradient is not wanted.
  int64_t pitch;
  Real* spare;
};

// The two halves of the backward pass. `grad` is one head's output gradient, padded with zeros to whole vectors.
// The first also asks the cache for the rows of `sums` that the second adds to.
template <typename T>
void differentiate_samples(const Problem& problem, const Gradients& gradients, const Batch<T>& batch,
                           const Softmax<Accumulator<T>>& softmax, const Accumulator<T>* grad,
                           Sums<Accumulator<T>> sums) {
  using Real = Accumulator<T>;
  constexpr ptrdiff_t kWidth = kLanes<Real>;
  Real dots[kBatch][4] = {};
  for_channel_blocks<Real>(problem.channels, [&](auto vectors, int first, auto available) {
    Vector<Real> parts[vectors];
    for (int v = 0; v < vectors; ++v) parts[v] = load(grad + first + v * kWidth);
    for (int index = 0; index < batch.count; ++index) {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const T* pixel = batch.pixels[corner][index] + first;
        Vector<Real> products{};
        for (int v = 0; v < vectors; ++v)
          products = multiply_add(parts[v], load(pixel + v * kWidth, available), products);
        dots[index][corner] += sum_lanes(products);
      }
    }
  });
  SampleId id = batch.first;
  for (int index = 0; index < batch.count; ++index, ++id.point) {
    while (id.point >= problem.first_points[id.level + 1]) ++id.level;
    for (int corner = 0; sums.data != nullptr && corner < 4; ++corner) {
      prefetch_pixel(sums.data + batch.pixel(corner, index) * sums.pitch, problem.channels);
    }
    gradients.store_sample<true>(problem, id, problem.levels[id.level], batch.cell(index), batch.weights[index],
                                 softmax, dots[index]);
  }
}

template <typename T>
void scatter_batch(const Problem& problem, const Batch<T>& batch, const Accumulator<T>* grad,
                   Sums<Accumulator<T>> sums) {
  using Real = Accumulator<T>;
  constexpr ptrdiff_t kWidth = kLanes<Real>;
  for_channel_blocks<Real>(problem.channels, [&](auto vectors, int first, auto available) {
    Vector<Real> parts[vectors];
    for (int v = 0; v < vectors; ++v) parts[v] = load(grad + first + v * kWidth);
    for (int index = 0; index < batch.count; ++index) {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const Vector<Real> share = splat(batch.shares[corner][index]);
        Real* to = batch.row_of(corner, index, sums.data, sums.pitch, sums.spare) + first;
        for (int v = 0; v < vectors; ++v) {
          store(to + v * kWidth, multiply_add(share, parts[v], load(to + v * kWidth, available)), available);
        }
      }
    }
  });
}

// `grad` is scratch for one head's output gradient.
template <typename T, typename Pixel>
void propagate_head(const Problem& problem, const Gradients& gradients, const Locator<Accumulator<T>>& locator,
                    Plane<Pixel> plane, int64_t image, int head, Accumulator<T>* grad, Sums<Accumulator<T>> sums) {
  Softmax<Accumulator<T>> softmax;
  locator.for_batches(plane, head, image * problem.queries, (image + 1) * problem.queries, [&](const auto& batch) {
    if (batch.first.point == 0) {
      const int64_t row = problem.item(batch.first) * problem.channels;
      convert(static_cast<const T*>(gradients.grad_output) + row, grad, problem.channels);
      softmax = batch.softmax;
      for (int channel = 0; problem.references && channel < problem.channels; ++channel) {
        softmax.mean_gradient += grad[channel] * widen(static_cast<const T*>(gradients.output)[row + channel]);
      }
    }
    if (gradients.wants_samples()) differentiate_samples(problem, gradients, batch, softmax, grad, sums);
    if (sums.data != nullptr) scatter_batch(problem, batch, grad, sums);
  });
}

template <typename T>
void backward(const Problem& problem, const Gradients& gradients, Call& call) {
  using Real = Accumulator<T>;
  const int64_t planes = problem.batch * problem.heads;
  const int64_t plane_size = int64_t{problem.pixels} * problem.channels;
  const bool packs = packing_pays(problem, problem.queries);
  const auto grad_size = round_up<int64_t>(problem.channels, 16);
  // Few samples touch so little of a plane that writing it out again would cost more than summing them.
  const bool sums_in_place = gradients.value != nullptr && !packs && std::is_same_v<T, Real>;
  const int64_t sums_size = gradients.value != nullptr && !sums_in_place ? round_up<int64_t>(plane_size, 16) : 0;
  const int64_t per_worker = 2 * grad_size + sums_size + (packs ? round_up<int64_t>(plane_size, 16) : 0);
  Real* scratch = call.scratch<Real>(per_worker * lesser<int64_t>(call.threads(), planes));
  const Locator<Real> locator(problem, call);
  if (!call.start(packs ? "packed heads" : "heads in place")) return;
  locator.prepare();

  parallel_ranges(call.threads(), sums_in_place ? planes * plane_size : 0, 1 << 19,
                  [&](int64_t begin, int64_t end, int) {
                    memset(static_cast<Real*>(gradients.value) + begin, 0, (end - begin) * sizeof(Real));
                  });
  parallel_tasks(call.threads(), planes, [&](int64_t task, int worker) {
    const int64_t image = task / problem.heads;
    const auto head = static_cast<int>(task % problem.heads);
    Real* grad = scratch + worker * per_worker;
    Real* spare = grad + grad_size;
    Real* own_sums = spare + grad_size;
    Real* packed = own_sums + sums_size;
    memset(grad, 0, (packed - grad) * sizeof(Real));
    Sums<Real> sums{sums_size > 0 ? own_sums : nullptr, problem.channels, spare};
    if (sums_in_place)
      sums = {static_cast<Real*>(gradients.value) + problem.plane(image, head), problem.pixel_pitch(), spare};
    with_plane<T>(problem, image, head, packs ? packed : nullptr, locator.zeros(),
                  [&](auto plane) { propagate_head<T>(problem, gradients, locator, plane, image, head, grad, sums); });
    for (int64_t pixel = 0; sums_size > 0 && pixel < problem.pixels; ++pixel) {
      T* to = static_cast<T*>(gradients.value) + problem.plane(image, head) + pixel * problem.pixel_pitch();
      prefetch_pixel(to + int64_t{kBatch} * problem.pixel_pitch(), problem.channels);
      convert(sums.data + pixel * problem.channels, to, problem.channels);
    }
  });

  if (!gradients.references) return;
  const int64_t count = problem.batch * problem.queries * problem.reference_levels * problem.reference_size;
  parallel_ranges(call.threads(), count, 1024, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) gradients.store_reference<Real>(problem, index);
  });
}

}  // namespace

template <>
void forward_cpu<kIsa>(const Problem& problem, void* output, Call& call) {
  with_float_type(problem.dtype,
                  [&](auto type) { forward(problem, static_cast<typename decltype(type)::Type*>(output), call); });
}

template <>
void backward_cpu<kIsa>(const Problem& problem, const Gradients& gradients, Call& call) {
  with_float_type(problem.dtype, [&](auto type) { backward<typename decltype(type)::Type>(problem, gradients, call); });
}

}  // namespace fatops::detail::deform_attn
