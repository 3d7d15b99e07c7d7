// The emulator's own tests: kernels with a known fault must fail, and the matrix instructions must multiply matrices.
#include <gtest/gtest.h>

#include <cstdlib>
#include <vector>

#include "core/cuda/barrier_ptx.cuh"
#include "core/cuda/packs.cuh"

namespace fatops::detail {
namespace {

using Ints = std::vector<int>;

constexpr int kThreads = 64;
constexpr int kPoisoned = emulator::kPoison * 0x10001;

// What a kernel leaves in one int for each thread.
Ints results_of(void (*kernel)(int*, int), int argument, Grid grid = {1, kThreads}, const char* order = "forward") {
  const char* before = std::getenv("FATOPS_EMULATED_ORDER");
  const std::string restored = before != nullptr ? before : "forward";
  setenv("FATOPS_EMULATED_ORDER", order, 1);
  Ints results(grid.blocks * grid.threads);
  const View subject = dense_view(results.data(), DType::i32, Device::cuda(), {grid.blocks, grid.threads});
  const Context context;
  const Status status = guarded("test", [&] {
    launch(Call("test", Operator::bias_act, subject, context), kernel, grid, results.data(), argument);
  });
  setenv("FATOPS_EMULATED_ORDER", restored.c_str(), 1);
  if (!status.ok()) throw std::runtime_error(status.message);
  return results;
}

__global__ void broadcast(int* out, int with_barrier) {
  __shared__ int value;
  if (threadIdx.x == 0) value = 7;
  if (with_barrier != 0) __syncthreads();
  out[threadIdx.x] = value;
}

TEST(Emulator, AMissingBarrierShowsInOneOrder) {
  EXPECT_EQ(results_of(broadcast, 1, {1, kThreads}, "reverse"), Ints(kThreads, 7));
  EXPECT_EQ(results_of(broadcast, 0), Ints(kThreads, 7));
  EXPECT_EQ(results_of(broadcast, 0, {1, kThreads}, "reverse").back(), kPoisoned);
  EXPECT_THROW(results_of(broadcast, 0, {1, kThreads}, "sideways"), std::runtime_error);
}

__device__ int* shared_in_function() {
  __shared__ int values[kThreads];
  return values;
}

// Kind 0 is the kernel's own static memory, 1 a device function's, and 2 dynamic.
template <int Kind>
__global__ void exchange(int* out, int shift) {
  __shared__ int own[kThreads];
  int* values = Kind == 0 ? own : Kind == 1 ? shared_in_function() : dynamic_shared<int>();
  out[global_thread()] = atomicExch(values + threadIdx.x + shift, 1);
}

constexpr Grid kTwoBlocks{2, kThreads, sizeof(int) * kThreads};

TEST(Emulator, EveryBlockStartsWithPoisonedSharedMemory) {
  for (const auto kernel : {exchange<0>, exchange<1>, exchange<2>}) {
    EXPECT_EQ(results_of(kernel, 0, kTwoBlocks), Ints(2 * kThreads, kPoisoned));
  }
}

TEST(Emulator, CatchesSharedAccessOutOfBounds) {
  EXPECT_DEATH(results_of(exchange<0>, 1, kTwoBlocks), "thread 63 of 64, block 0 .*global-buffer-overflow");
  EXPECT_DEATH(results_of(exchange<2>, -1, kTwoBlocks), "thread 0 of 64.*heap-buffer-overflow");
}

TEST(Emulator, KeepsTheLimitsOfALaunch) {
  const size_t room = loaded_gpu(Operator::bias_act, 0).shared_bytes_per_block - sizeof(int) * kThreads;
  EXPECT_NO_THROW(results_of(exchange<0>, 0, {1, kThreads, room}));
  EXPECT_THROW(results_of(exchange<0>, 0, {1, kThreads, room + 1}), std::runtime_error);
  EXPECT_THROW(results_of(broadcast, 1, {1, 1025}), std::runtime_error);
}

__global__ void move_vector(int* out, int from) { Pack<int, 4>::load(out + from).store(out); }

TEST(Emulator, CatchesAMisalignedVectorAccess) {
  EXPECT_NO_THROW(results_of(move_vector, 4));
  EXPECT_DEATH(results_of(move_vector, 2), "misaligned address");
}

__global__ void diverge(int*, int in_warp) {
  if (threadIdx.x % 2 == 0) {
    __syncthreads();
  } else if (in_warp != 0) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

TEST(Emulator, CatchesDivergentBarriers) {
  EXPECT_DEATH(results_of(diverge, 0), "deadlock: every thread of a block");
  EXPECT_DEATH(results_of(diverge, 1), "deadlock: every lane of a mask");
}

__global__ void cooperate(int* out, int) {
  const int lane = warp_lane();
  const unsigned third = __match_any_sync(kWholeWarp, lane % 3);
  const int results[] = {static_cast<int>(third),
                         __reduce_add_sync(third, lane),
                         static_cast<int>(__ballot_sync(kWholeWarp, lane < 5)),
                         __shfl_sync(kWholeWarp, lane, 9, 8),
                         __shfl_up_sync(kWholeWarp, lane, 1, 4),
                         __shfl_down_sync(kWholeWarp, lane, 2),
                         sum_over_lanes(lane),
                         __syncthreads_count(lane == 0)};
  if (threadIdx.x < std::size(results)) out[threadIdx.x] = results[threadIdx.x];
}

TEST(Emulator, LanesCooperate) {
  Ints expected{0x49249249, 176, 0x1f, 1, 4, 7, 496, 2};
  expected.resize(kThreads);
  EXPECT_EQ(results_of(cooperate, 0), expected);
  EXPECT_EQ(results_of(cooperate, 0, {1, kThreads}, "reverse"), expected);
}

__global__ void copy_in_two_groups(int* out, int) {
  __shared__ int4 staged[2];
  alignas(16) static const int source[] = {1, 2, 3, 4};
  for (int4& to : staged) {
    ptx::copy_async(&to, source, 12);
    ptx::commit_copies();
  }
  ptx::wait_for_copies<1>();
  if (threadIdx.x == 0) memcpy(out, staged, sizeof(staged));
}

TEST(Emulator, AnAsynchronousCopyLandsWhenItIsWaitedFor) {
  if (FATOPS_ARCH < 80) {
    EXPECT_DEATH(results_of(copy_in_two_groups, 0, {1, 8}), "must exist on the emulated architecture");
  } else {
    EXPECT_EQ(results_of(copy_in_two_groups, 0, {1, 8}),
              (Ints{1, 2, 3, 0, kPoisoned, kPoisoned, kPoisoned, kPoisoned}));
  }
}

// The second warp hands the first a value.
__global__ void hand_over(int* out, int arrivals) {
  __shared__ ptx::Mbarrier barrier;
  __shared__ int value;
  if (threadIdx.x == 0) ptx::mbarrier_init(barrier, arrivals);
  __syncthreads();
  if (threadIdx.x == kThreads - 1) value = 7;
  if (block_warp() == 1) ptx::mbarrier_arrive(barrier);
  ptx::mbarrier_wait(barrier, 0);
  out[threadIdx.x] = value;
}

TEST(Emulator, AnMbarrierHoldsItsWaitersUntilTheLastArrival) {
  if (FATOPS_ARCH < 80) {
    EXPECT_DEATH(results_of(hand_over, kWarpSize), "must exist on the emulated architecture");
  } else {
    EXPECT_EQ(results_of(hand_over, kWarpSize), Ints(kThreads, 7));
    EXPECT_DEATH(results_of(hand_over, kWarpSize + 1), "deadlock");
  }
}

int left_at(int row, int step) { return (row * 5 + step * step) % 13 - 6; }
int right_at(int step, int column) { return (step * 3 + column * column * 2) % 11 - 5; }

// Four blocks each compute 1 + left (16 x 16) right (16 x 8) into `out`, in the manner that `way` chooses.
template <typename T>
__global__ void multiply(int* out, int way) {
  __shared__ __align__(16) T left[16][16], right[16][8];
  const int lane = warp_lane();
  const int group = lane / 4;
  const int member = lane % 4;
  for (int index = lane; index < 256; index += kWarpSize) {
    left[index / 16][index % 16] = narrow<T>(left_at(index / 16, index % 16));
    if (index < 128) right[index / 8][index % 8] = narrow<T>(right_at(index / 8, index % 8));
  }
  __syncwarp();
  uint32_t a[4];
  uint32_t b[2];
  ptx::load_matrices(a, &left[lane % 16][lane / 16 * 8]);
  ptx::load_matrices_transposed(b, right[lane % 16]);
  float sums[] = {1, 1, 1, 1};
  if (way == 0) {
    ptx::mma_16x8x16<T>(sums, a, b);
  } else if (way == 1) {
    ptx::load_matrices(b, right[lane % 16]);
    ptx::mma_16x8x16<T>(sums, a, {ptx::transpose_matrix(b[0]), ptx::transpose_matrix(b[1])});
  } else {
    const auto noisy = [](int value) { return __float_as_uint(static_cast<float>(value)) | 0x1fff; };
    for (const int step : {member, member + 8}) {
      ptx::mma_tf32_16x8x8(sums,
                           {noisy(left_at(group, step)), noisy(left_at(group + 8, step)),
                            noisy(left_at(group, step + 4)), noisy(left_at(group + 8, step + 4))},
                           {noisy(right_at(step, group)), noisy(right_at(step + 4, group))});
    }
  }
  for (int index = 0; index < 4; ++index) {
    out[(group + index / 2 * 8) * 8 + 2 * member + index % 2] = __float_as_int(sums[index]);
  }
}

TEST(Emulator, MatrixInstructionsMultiply) {
  if (FATOPS_ARCH < 80) GTEST_SKIP() << "mma needs sm_80";
  Ints expected;
  for (int index = 0; index < 128; ++index) {
    int sum = 1;
    for (int step = 0; step < 16; ++step) sum += left_at(index / 8, step) * right_at(step, index % 8);
    expected.push_back(__float_as_int(static_cast<float>(sum)));
  }
  for (const int way : {0, 1, 2}) EXPECT_EQ(results_of(multiply<Half>, way, {4, kWarpSize}), expected) << way;
  EXPECT_EQ(results_of(multiply<BFloat16>, 0, {4, kWarpSize}), expected);
}

TEST(Emulator, IntrinsicsGiveKnownValues) {
  EXPECT_EQ(__byte_perm(0x33221100, 0x77665544, 0x7250), 0x77225500U);
  EXPECT_EQ(__funnelshift_l(0x80000000, 1, 33), 3U);
  EXPECT_EQ(__funnelshift_r(2, 1, 1), 0x80000001U);
  EXPECT_EQ(__brev(6), 0x60000000U);
  const __half2 pair = __floats2half2_rn(1.5F, -2);
  EXPECT_EQ(bit_cast<uint32_t>(__hfma2(pair, pair, pair)), 0x40004380U);
  EXPECT_EQ(__hlt2_mask(pair, __habs2(pair)), 0xffff0000U);
  EXPECT_EQ(bit_cast<uint32_t>(__floats2bfloat162_rn(257, 259)), 0x43824380U);
}

}  // namespace
}  // namespace fatops::detail
