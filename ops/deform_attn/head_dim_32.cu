// Each multiprocessor has one large block, which takes a run of one head's items at a time. So all that its L1 cache
// holds is the pixels that this run samples: a compact patch in an encoder, and the coarse levels anywhere.
#include "deform_attn/head_dim_32.cuh"

#include "core/cuda/divisor.cuh"

namespace fatops::detail::deform_attn {
namespace {

using head_dim_32::kMaxThreads;

constexpr int kChannels = 32;

// A group of lanes reads one head of a pixel, 16 bytes each.
template <typename T>
struct Lanes {
  static constexpr int kEach = kPerVector<T>;
  static constexpr int kGroup = kChannels / kEach;
  static constexpr int kGroupBits = kGroup == 8 ? 3 : 2;
  // 16-bit heads go in pairs, which share their cache lines and lie in different banks.
  static constexpr int kHeadBits = 3 - kGroupBits;
  static constexpr int kInFlight = head_dim_32::kInFlight<sizeof(T)>;
};

// A plane is the (query, head) items of one image's head or pair of heads.
struct Params {
  int split_bits = 0;  // log2 of the groups that share an item's samples, where there are few items.
  int threads;
  int blocks;
  int planes;
  int pitch_bytes;
  Divisor plane_items;
  Divisor planes_per_image;
  int planes_per_round;  // With `items_per_round`, how far the whole grid moves on.
  int items_per_round;

  Params(const Problem& problem, int group_bits, int head_bits, const Gpu& gpu)
      : planes(static_cast<int>(problem.batch * problem.heads >> head_bits)),
        pitch_bytes(static_cast<int>(problem.pixel_pitch() * size_of(problem.dtype))),
        plane_items(problem.queries << head_bits),
        planes_per_image(problem.heads >> head_bits) {
    const int64_t resident = int64_t{gpu.multiprocessors} * kMaxThreads;
    int64_t lanes = problem.items() << group_bits;
    for (; group_bits + split_bits < 5 && 2 * lanes <= resident; lanes *= 2) ++split_bits;
    // Equal rounds, so that no multiprocessor idles through the last.
    threads = static_cast<int>(round_up(ceil_div(lanes, ceil_div(lanes, resident) * gpu.multiprocessors), kWarpSize));
    blocks = static_cast<int>(lesser<int64_t>(ceil_div(lanes, threads), gpu.multiprocessors));
    const int items = blocks * threads >> (group_bits + split_bits);
    planes_per_round = items / plane_items.value();
    items_per_round = items % plane_items.value();
  }
};

// The samples that a warp has located, one for each lane. Lives in shared memory.
struct Located {
  // A spare entry after each group keeps the entries that a warp reads at once in different banks.
  static constexpr int kEntries = kWarpSize + kWarpSize / 4;
  using Floats = Pack<float, 4>;

  // Over the batch. A corner that is off the map repeats its neighbour, and a dead sample reads any pixel, so that no
  // load needs a predicate: those would take the registers that let eight be in flight.
  int4 pixels[kEntries];
  Floats values[kEntries];  // The corners' shares, or the dot products that the backward pass has found for them.
};

// Bits of `Cell::corners`.
constexpr unsigned kLeft = 5, kRight = 10, kTop = 3, kBottom = 12;

// A repeated pixel gets half of its share each time. With a share of 0, an infinite value would give NaN.
// The first share of a dead sample is minus zero.
__device__ __forceinline__ Located::Floats shares_of(const Cell<float>& cell, float weight) {
  const auto along = [&](float position, unsigned before, unsigned after) {
    const bool has_before = (cell.corners & before) != 0, has_after = (cell.corners & after) != 0;
    const float half = (has_before ? 1 - position : position) / 2;
    return has_before && has_after ? Pair<float>{1 - position, position} : Pair<float>{half, half};
  };
  const auto [left, right] = along(cell.a, kLeft, kRight);
  const auto [top, bottom] = along(cell.b, kTop, kBottom);
  const float shares[] = {cell.corners != 0 ? fma(weight * top, left, 0.0F) : -0.0F, weight * top * right,
                          weight * bottom * left, weight * bottom * right};
  return bit_cast<Located::Floats>(shares);
}

struct Item {
  int query;  // Over the batch.
  int head;
  int first_pixel;  // Of its image.
  bool real;        // Lanes beyond the last item repeat a real one and store nothing, so that warps stay whole.
};

// `Plain` samples are bilinear, with locations and weights in fp32.
template <typename T, bool Plain>
class Walker {
  using L = Lanes<T>;

 public:
  struct Sample {
    SampleId id;
    Cell<float> cell;
    float weight;
    bool real;
  };

  __device__ Walker(const Problem& problem, const Params& params, LevelTable& table)
      : problem_(problem), params_(params), table_(table), located_(dynamic_shared<Located>()[block_warp()]) {}

  static __device__ __forceinline__ int group_lane() { return warp_lane() % L::kGroup; }
  __device__ __forceinline__ int item_lanes() const { return L::kGroup << params_.split_bits; }
  __device__ __forceinline__ int group() const { return (warp_lane() & (item_lanes() - 1)) >> L::kGroupBits; }
  __device__ __forceinline__ uint32_t index_of(const Item& item) const {
    return item.query * problem_.heads + item.head;
  }
  // Of the group's samples.
  __device__ __forceinline__ Located::Floats* values() const { return located_.values + first_entry(); }

  // Loads the level table, and calls `body(item)` with each of this lane's items, or with none if the table is wrong.
  // For the whole block.
  template <typename Body>
  __device__ __forceinline__ void for_each_item(const Body& body) const {
    int plane = static_cast<int>(global_thread()) >> (L::kGroupBits + params_.split_bits);
    int index = params_.plane_items.split(plane);
    const auto item_at = [&](int query) {
      int image = min(plane, params_.planes - 1);
      const int head = params_.planes_per_image.split(image) << L::kHeadBits | (index & ((1 << L::kHeadBits) - 1));
      return Item{image * problem_.queries + query, head, image * problem_.pixels, plane < params_.planes};
    };
    prefetch(item_at(index >> L::kHeadBits));
    table_.load(problem_);
    if (table_.wrong) return;
    int query = table_.query_at<3>(problem_, index >> L::kHeadBits);
    while (__any_sync(kWholeWarp, plane < params_.planes) != 0) {
      const Item item = item_at(query);
      index += params_.items_per_round;
      plane += params_.planes_per_round;
      if (index >= params_.plane_items.value()) {
        index -= params_.plane_items.value();
        ++plane;
      }
      if (plane < params_.planes) {
        query = table_.query_at<3>(problem_, index >> L::kHeadBits);
        prefetch(item_at(query));
      }
      body(item);
    }
  }

  // Each lane locates one of the next `item_lanes()` points. A group then reads the samples of its own lanes.
  __device__ __forceinline__ Sample locate(const Item& item, int first_point, const Softmax<float>& softmax) const {
    const int point = first_point + (group_lane() << params_.split_bits) + group();
    Sample sample{{item.query, item.head, min(point, problem_.points - 1), 0}, {}, 0, point < problem_.points};
    sample.id.level = problem_.level_of(sample.id.point);
    const Level level = table_.levels[sample.id.level];
    if constexpr (Plain) {
      const uint32_t index = index_of(item) * problem_.points + sample.id.point;
      const float2 location = __ldg(static_cast<const float2*>(problem_.locations.data) + index);
      sample.weight = __ldg(static_cast<const float*>(problem_.weights.data) + index);
      sample.cell = Problem::cell_at(level, Problem::position_of<float>(level, {location.x, location.y}));
    } else {
      sample.weight = problem_.weight(sample.id, softmax);
      sample.cell = problem_.cell<float>(sample.id, level);
    }
    if (!sample.real) sample.cell.corners = 0;
    const unsigned corners = sample.cell.corners;
    const int has_left = (corners & kLeft) != 0 ? 1 : 0, has_right = (corners & kRight) != 0 ? 1 : 0;
    const int has_top = (corners & kTop) != 0 ? 1 : 0, has_bottom = (corners & kBottom) != 0 ? 1 : 0;
    const int first =
        item.first_pixel + (corners != 0 ? sample.cell.top_left + (1 - has_left) + (1 - has_top) * level.width : 0);
    const int across = has_left & has_right, down = (has_top & has_bottom) * level.width;
    __syncwarp();
    located_.pixels[first_entry() + group_lane()] =
        make_int4(first, first + across, first + down, first + down + across);
    return sample;
  }

  // Calls `body(sample of the group, its corners)`.
  template <typename Body>
  __device__ __forceinline__ void gather(const Item& item, int first_point, const Body& body) const {
    __syncwarp();
    const T* head = static_cast<const T*>(problem_.value) + (item.head * L::kGroup + group_lane()) * L::kEach;
    const int count = min(((problem_.points - first_point - 1) >> params_.split_bits) + 1, L::kGroup);
#pragma unroll 1
    for (int first = 0; first < count; first += L::kInFlight) {
      Pack<T, L::kEach> corners[L::kInFlight][4];
#pragma unroll
      for (int sample = 0; sample < L::kInFlight; ++sample) {
        const int4 stored = located_.pixels[first_entry() + first + sample];
        const int pixels[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          corners[sample][corner] = Pack<T, L::kEach>::load_constant(row_at(head, pixels[corner], params_.pitch_bytes));
        }
      }
#pragma unroll
      for (int sample = 0; sample < L::kInFlight; ++sample) body(first + sample, corners[sample]);
    }
  }

 private:
  static __device__ __forceinline__ int first_entry() { return warp_lane() / L::kGroup * (L::kGroup + 1); }

  // Samples come from main memory, and a warp that waits for them has no gather in flight.
  __device__ __forceinline__ void prefetch(const Item& item) const {
    const uint32_t sample =
        index_of(item) * problem_.points + min(4 * (warp_lane() & (item_lanes() - 1)), problem_.points - 1);
    const auto fetch = [&](const AnyFloats& array, int elements) {
      const int bytes = Plain || array.dtype == DType::f32 ? 4 : array.dtype == DType::f64 ? 8 : 2;
      ptx::prefetch_to_l2(static_cast<const char*>(array.data) + uint64_t{sample} * (elements * bytes));
    };
    fetch(problem_.locations, 2);
    fetch(problem_.weights, 1);
  }

  const Problem& problem_;
  const Params& params_;
  LevelTable& table_;
  Located& located_;
};

template <typename T, bool Plain>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Params params, T* output) {
  using L = Lanes<T>;
  __shared__ LevelTable table;
  const Walker<T, Plain> walker(problem, params, table);
  walker.for_each_item([&](const Item& item) {
    Softmax<float> softmax;
    if (!Plain && problem.references)
      softmax = softmax_over_lanes<float>(problem, walker.index_of(item), walker.item_lanes());
    float accumulators[L::kEach] = {};
#pragma unroll 1
    for (int first_point = 0; first_point < problem.points; first_point += walker.item_lanes()) {
      const auto sample = walker.locate(item, first_point, softmax);
      walker.values()[walker.group_lane()] = shares_of(sample.cell, sample.weight);
      walker.gather(item, first_point, [&](int index, const auto& corners) {
        const auto shares = bit_cast<Shares<float>>(walker.values()[index]);
        add_corners(shares.of, corners, accumulators, [&](int) { return shares.has(0); });
      });
    }
    sum_over_groups(accumulators, L::kGroup, walker.item_lanes());
    if (item.real && walker.group() == 0) {
      store_narrowed(output + size_t{walker.index_of(item) * L::kGroup + walker.group_lane()} * L::kEach, accumulators);
    }
  });
  if (table.wrong) fill_with_nan(output, problem.items() * kChannels * int64_t{sizeof(T)});
}

template <typename T, bool Plain>
__global__ void __launch_bounds__(kMaxThreads, 1)
    sample_gradient_kernel(const FATOPS_GRID_CONSTANT Problem problem, const Params params,
                           const FATOPS_GRID_CONSTANT Backward backward) {
  using L = Lanes<T>;
  __shared__ LevelTable table;
  const Walker<T, Plain> walker(problem, params, table);
  pdl_launch_dependents();
  walker.for_each_item([&](const Item& item) {
    const auto softmax = [&] {
      return Plain ? Softmax<float>{} : backward.softmax<float>(problem, {item.query, item.head, 0, 0});
    };
    float grad[L::kEach];
    load_widened(static_cast<const T*>(backward.grad_output) +
                     size_t{walker.index_of(item) * L::kGroup + walker.group_lane()} * L::kEach,
                 grad);
#pragma unroll 1
    for (int first_point = 0; first_point < problem.points; first_point += walker.item_lanes()) {
      const auto sample = walker.locate(item, first_point, softmax());
      walker.gather(item, first_point, [&](int index, const auto& corners) {
        float dots[4];
        dot_corners(grad, corners, dots);
        const float dot = sum_four_over_group(dots, L::kGroup);
        if (walker.group_lane() < 4) reinterpret_cast<float*>(walker.values() + index)[walker.group_lane()] = dot;
      });
      __syncwarp();
      if (!item.real || !sample.real) continue;
      float dots[4];
      widen_pack(walker.values()[walker.group_lane()], dots);
      backward.store_sample(problem, sample.id, table.levels[sample.id.level], sample.cell, sample.weight, softmax(),
                            dots);
    }
  });
  if (table.wrong) backward.fail();
}

// Calls `body(Tag<T>{}, whether the samples are plain as a constant, params, grid)`.
template <typename Body>
void with_params(const Problem& problem, const Call& call, const Body& body) {
  with_single_precision_type(problem.dtype, [&](auto type) {
    using L = Lanes<typename decltype(type)::Type>;
    const Params params(problem, L::kGroupBits, L::kHeadBits, call.gpu());
    const Grid grid{params.blocks, params.threads, params.threads / kWarpSize * sizeof(Located)};
    problem.has_plain_samples() ? body(type, std::true_type{}, params, grid)
                                : body(type, std::false_type{}, params, grid);
  });
}

}  // namespace

void forward_head_dim_32(const Problem& problem, void* output, const Call& call) {
  with_params(problem, call, [&](auto type, auto plain, const Params& params, const Grid& grid) {
    using T = typename decltype(type)::Type;
    launch(call, forward_kernel<T, plain>, grid, problem, params, static_cast<T*>(output));
  });
}

void sample_gradients_head_dim_32(const Problem& problem, const Backward& backward, const Call& call) {
  with_params(problem, call, [&](auto type, auto plain, const Params& params, const Grid& grid) {
    launch(call, sample_gradient_kernel<typename decltype(type)::Type, plain>, grid, problem, params, backward);
  });
}

}  // namespace fatops::detail::deform_attn
