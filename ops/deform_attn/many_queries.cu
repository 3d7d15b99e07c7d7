// The forward pass for heads of 32 channels and enough queries to fill the GPU, which the L1 cache's bandwidth bounds.
//
// A lane loads a few consecutive samples of one level in wide loads, a task ahead, and locates each in some thirty
// instructions. A sample then reaches the lanes that gather it as one 16-byte word of shared memory.
#include "core/cuda/divisor.cuh"
#include "deform_attn/head_dim_32.cuh"
#include "deform_attn/interior.cuh"
#include "deform_attn/tile_order.cuh"

namespace fatops::detail::deform_attn {
namespace {

using namespace many_queries;

constexpr int kChannels = 32;
constexpr int kPassPoints = 16;  // That an item's lanes load together.
// Of a sample's `top_left`. The bits above them hold its level's width.
constexpr int kPixelBits = kManyQueriesPixelBits;

template <typename T>
struct Lanes {
  static constexpr int kEach = kPerVector<T>;
  static constexpr int kGroup = kChannels / kEach;  // The lanes of an item.
  static constexpr int kItems = kWarpSize / kGroup;
  static constexpr int kPoints = kPassPoints / kGroup;
  static constexpr int kHeadBits = sizeof(T) == 2 ? 1 : 0;
  static constexpr int kInFlight = in_flight(sizeof(T));
  static constexpr int kThreads = threads(sizeof(T));
};

// A task is one warp's items. A plane has the tasks of one image's head, or pair of heads in 16 bits.
struct Params {
  int tasks;
  int pitch_bytes;
  Divisor run_tasks;  // Blocks take turns at runs of consecutive tasks.
  Divisor plane_tasks;
  Divisor planes_per_image;
};

struct Item {
  int index;   // Of its query and head, over the batch. Its complement beyond the last task.
  int vector;  // Of its head in its image's first pixel.

  __device__ __forceinline__ uint32_t place() const { return index < 0 ? ~index : index; }
};

template <typename T>
class Worker {
  using L = Lanes<T>;

 public:
  __device__ Worker(const Problem& problem, const Params& params, const LevelTable& table, InteriorSample* samples)
      : problem_(problem), params_(params), table_(table), samples_(samples) {}

  // This group's item in its warp's task number `turn`. One beyond its plane's last query repeats that query.
  __device__ __forceinline__ Item item_at(int turn) const {
    int run = turn * (L::kThreads / kWarpSize) + block_warp();
    const int in_run = params_.run_tasks.split(run);
    const int task = static_cast<int>(run * gridDim.x + blockIdx.x) * params_.run_tasks.value() + in_run;
    int image = min(task, params_.tasks - 1);
    const int in_plane = params_.plane_tasks.split(image) * L::kItems + warp_lane() / L::kGroup;
    const int head = params_.planes_per_image.split(image) << L::kHeadBits | (in_plane & L::kHeadBits);
    int query = min(in_plane >> L::kHeadBits, problem_.queries - 1);
    if (problem_.queries == problem_.pixels && table_.regular)
      query = TileOrder(table_.levels, problem_.level_count, kTileRows, kTileColumns).pixel_at(query, problem_.pixels);
    const int index = (image * problem_.queries + query) * problem_.heads + head;
    return {task < params_.tasks ? index : ~index, (image * problem_.pixels * problem_.heads + head) * L::kGroup};
  }

  __device__ __forceinline__ void load(uint32_t item, int first_point) {
    const uint32_t sample = item * problem_.points + own_point(first_point);
    load_widened(static_cast<const float*>(problem_.locations.data) + 2 * size_t{sample}, locations_);
    load_widened(static_cast<const float*>(problem_.weights.data) + sample, weights_);
  }

  // Takes the samples that were loaded for `item`, and leaves those of `next`.
  __device__ __forceinline__ void run(const Item& item, const Item& next, T* output) {
    const T* left =
        static_cast<const T*>(problem_.value) + size_t{static_cast<uint32_t>(item.vector + lane())} * L::kEach;
    float sums[L::kEach] = {};
#pragma unroll 1
    for (int first = 0; first < problem_.points; first += kPassPoints) {
      const Level level = table_.levels[problem_.level_of(own_point(first))];
      const bool is_last = first + kPassPoints >= problem_.points;
#pragma unroll
      for (int step = 0; step < L::kPoints; ++step) {
        locate(level, step);
        if (step == L::kPoints - 1) load(is_last ? next.place() : item.index, is_last ? 0 : first + kPassPoints);
        gather(left, min(problem_.points - first, kPassPoints) / L::kPoints, sums);
      }
    }
    if (has_nan(sums)) {
      const int heads = problem_.heads;
      exact_sums<false>(problem_, table_.levels, {item.index / heads, item.index % heads, 0, 0}, left, sums);
    }
    store_narrowed(output + size_t{static_cast<uint32_t>(item.index * L::kGroup + lane())} * L::kEach, sums);
  }

 private:
  static __device__ __forceinline__ int lane() { return block_thread() % L::kGroup; }
  __device__ __forceinline__ int own_point(int first) const {
    return min(first + lane() * L::kPoints, problem_.points - L::kPoints);
  }

  __device__ __forceinline__ void locate(const Level& level, int step) const {
    // A table on the GPU may hold a level that these samples cannot describe. NaN sends its items to `exact_sums`.
    const bool fits = level.height >= 2 && within(level.width - 2, (1 << (32 - kPixelBits)) - 2);
    const auto position = Problem::position_of<float>(level, {locations_[2 * step], locations_[2 * step + 1]});
    InteriorSample sample(position, fits ? weights_[step] : NAN, static_cast<float>(level.width),
                          static_cast<float>(level.height));
    sample.top_left =
        fits ? sample.top_left + static_cast<int>(level.start | static_cast<uint32_t>(level.width) << kPixelBits) : 0;
    __syncwarp();
    samples_[lane()] = sample;
    __syncwarp();
  }

  __device__ __forceinline__ void gather(const T* left, int count, float (&sums)[L::kEach]) const {
    const T* right = row_at(left, 1, params_.pitch_bytes);
#pragma unroll 1
    for (const InteriorSample* first = samples_; first < samples_ + count; first += L::kInFlight) {
      InteriorSample taken[L::kInFlight];
      Pack<T, L::kEach> corners[L::kInFlight][4];
#pragma unroll
      for (int sample = 0; sample < L::kInFlight; ++sample) {
        taken[sample] = first[sample];
        const int top = taken[sample].top_left & ((1 << kPixelBits) - 1);
        const auto width = static_cast<int>(static_cast<uint32_t>(taken[sample].top_left) >> kPixelBits);
        load_cell(left, right, top, width, params_.pitch_bytes, corners[sample]);
      }
#pragma unroll
      for (int sample = 0; sample < L::kInFlight; ++sample) taken[sample].add(corners[sample], sums);
    }
  }

  const Problem& problem_;
  const Params& params_;
  const LevelTable& table_;
  InteriorSample* samples_;
  float locations_[2 * L::kPoints];
  float weights_[L::kPoints];
};

template <typename T>
__global__ void __launch_bounds__(Lanes<T>::kThreads, 1)
    many_queries_kernel(const FATOPS_GRID_CONSTANT Problem problem, const FATOPS_GRID_CONSTANT Params params,
                        T* output) {
  using L = Lanes<T>;
  __shared__ LevelTable table;
  // A spare entry after each item's keeps those that a warp reads at once in different banks.
  __shared__ InteriorSample samples[L::kThreads / L::kGroup][L::kGroup + 1];
  table.load(problem);
  if (table.wrong) return fill_with_nan(output, problem.items() * kChannels * int64_t{sizeof(T)});
  Worker<T> worker(problem, params, table, samples[threadIdx.x / L::kGroup]);
  // Each lane of a group finds the item of one of its next turns.
  Item item{}, found{};
#pragma unroll 1
  for (int turn = 0; item.index >= 0; ++turn) {
    if (turn % L::kGroup == 0) found = worker.item_at(turn + block_thread() % L::kGroup);
    const Item next{__shfl_sync(kWholeWarp, found.index, turn % L::kGroup, L::kGroup),
                    __shfl_sync(kWholeWarp, found.vector, turn % L::kGroup, L::kGroup)};
    turn == 0 ? worker.load(next.place(), 0) : worker.run(item, next, output);
    item = next;
  }
}

}  // namespace

void forward_many_queries(const Problem& problem, void* output, const Call& call) {
  with_single_precision_type(problem.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    using L = Lanes<T>;
    const int plane_tasks = ceil_div(problem.queries << L::kHeadBits, L::kItems);
    const int tasks = static_cast<int>(problem.batch * problem.heads >> L::kHeadBits) * plane_tasks;
    const int blocks = call.gpu().multiprocessors;
    const Params params{tasks, problem.pixel_pitch() * int{sizeof(T)},
                        Divisor(ceil_div(tasks, blocks * ceil_div(tasks, blocks * kRunTasks))), Divisor(plane_tasks),
                        Divisor(problem.heads >> L::kHeadBits)};
    launch(call, many_queries_kernel<T>, {blocks, L::kThreads}, problem, params, static_cast<T*>(output));
  });
}

}  // namespace fatops::detail::deform_attn
