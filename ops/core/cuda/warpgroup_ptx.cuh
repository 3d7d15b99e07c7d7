// The matrix instructions that four warps issue together. Only sm_90a has them. tests/emulator has a twin of this file.
#pragma once

#include "core/cuda/ptx.cuh"

namespace fatops::detail::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Makes this thread's writes to shared memory visible to the products that follow the next barrier.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_wait_for_all_but_last() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// The sums may be touched only after this.
template <int Count>
__device__ __forceinline__ void wgmma_wait(float (&sums)[Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// clang-format off
#define FATOPS_SUMS_4(at) "+f"(sums[(at)]), "+f"(sums[(at) + 1]), "+f"(sums[(at) + 2]), "+f"(sums[(at) + 3])
#define FATOPS_SUMS_16(at) FATOPS_SUMS_4(at), FATOPS_SUMS_4((at) + 4), FATOPS_SUMS_4((at) + 8), FATOPS_SUMS_4((at) + 12)
#define FATOPS_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FATOPS_NAMES_32 FATOPS_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FATOPS_NAMES_48 FATOPS_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FATOPS_NAMES_64 FATOPS_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FATOPS_NAMES_80 FATOPS_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FATOPS_NAMES_96 FATOPS_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FATOPS_NAMES_112 FATOPS_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define FATOPS_NAMES_128 FATOPS_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FATOPS_SUMS_64(at) FATOPS_SUMS_16(at), FATOPS_SUMS_16((at) + 16), FATOPS_SUMS_16((at) + 32), FATOPS_SUMS_16((at) + 48)
// The two operands come after the sums, so their numbers depend on N. `operands` picks from the five that follow.
#define FATOPS_IN_SHARED(first, second, third, fourth, fifth) "%" #first ", %" #second
#define FATOPS_IN_REGISTERS(first, second, third, fourth, fifth) "{%" #first ", %" #second ", %" #third ", %" #fourth "}, %" #fifth
#define FATOPS_WGMMA(form, flags, operands, ...)                                                                    \
  if constexpr (N == 32) {                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32" form " {" FATOPS_NAMES_16 "}, "                              \
                 operands(16, 17, 18, 19, 20) ", 1, 1, 1" flags ";" : FATOPS_SUMS_16(0) : __VA_ARGS__);             \
  } else if constexpr (N == 64) {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" form " {" FATOPS_NAMES_32 "}, "                              \
                 operands(32, 33, 34, 35, 36) ", 1, 1, 1" flags ";"                                                 \
                 : FATOPS_SUMS_16(0), FATOPS_SUMS_16(16) : __VA_ARGS__);                                            \
  } else if constexpr (N == 96) {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96" form " {" FATOPS_NAMES_48 "}, "                              \
                 operands(48, 49, 50, 51, 52) ", 1, 1, 1" flags ";"                                                 \
                 : FATOPS_SUMS_16(0), FATOPS_SUMS_16(16), FATOPS_SUMS_16(32) : __VA_ARGS__);                        \
  } else if constexpr (N == 128) {                                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" form " {" FATOPS_NAMES_64 "}, "                             \
                 operands(64, 65, 66, 67, 68) ", 1, 1, 1" flags ";" : FATOPS_SUMS_64(0) : __VA_ARGS__);             \
  } else {                                                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256" form " {" FATOPS_NAMES_128 "}, "                            \
                 operands(128, 129, 130, 131, 132) ", 1, 1, 1" flags ";"                                            \
                 : FATOPS_SUMS_64(0), FATOPS_SUMS_64(64) : __VA_ARGS__);                                            \
  }
#define FATOPS_WGMMA_SHARED(form, flags) FATOPS_WGMMA(form, flags, FATOPS_IN_SHARED, "l"(a), "l"(b))
#define FATOPS_WGMMA_REGISTERS(form, flags) \
  FATOPS_WGMMA(form, flags, FATOPS_IN_REGISTERS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
// clang-format on

// Starts sums (64 x N) += a * b over 32 bytes of K; floats are taken as TF32. The operands are
// descriptors of shared memory, along whose rows K runs unless `Transposed`. Each warp holds 16 rows of the
// sums, as N / 8 results of `mma_16x8x16`.
template <typename T, int N, bool Transposed>
__device__ __forceinline__ void wgmma(float* sums, uint64_t a, uint64_t b) {
  static_assert(N == 32 || N == 64 || N == 96 || N == 128 || N == 256);
  if constexpr (std::is_same_v<T, float>) {
    static_assert(!Transposed);
    FATOPS_WGMMA_SHARED("k8.f32.tf32.tf32", "")
  } else if constexpr (std::is_same_v<T, Half> && Transposed) {
    FATOPS_WGMMA_SHARED("k16.f32.f16.f16", ", 1, 1")
  } else if constexpr (std::is_same_v<T, Half>) {
    FATOPS_WGMMA_SHARED("k16.f32.f16.f16", ", 0, 0")
  } else if constexpr (Transposed) {
    FATOPS_WGMMA_SHARED("k16.f32.bf16.bf16", ", 1, 1")
  } else {
    FATOPS_WGMMA_SHARED("k16.f32.bf16.bf16", ", 0, 0")
  }
}

// The same with A in registers, as `mma_16x8x16` or `mma_tf32_16x8x8` takes it. They must stay as they are until
// `wgmma_wait`.
template <typename T, int N>
__device__ __forceinline__ void wgmma(float* sums, const uint32_t (&a)[4], uint64_t b) {
  if constexpr (std::is_same_v<T, float>) {
    FATOPS_WGMMA_REGISTERS("k8.f32.tf32.tf32", "")
  } else if constexpr (std::is_same_v<T, Half>) {
    FATOPS_WGMMA_REGISTERS("k16.f32.f16.f16", ", 0")
  } else {
    FATOPS_WGMMA_REGISTERS("k16.f32.bf16.bf16", ", 0")
  }
}

#undef FATOPS_WGMMA_REGISTERS
#undef FATOPS_WGMMA_SHARED
#undef FATOPS_WGMMA
#undef FATOPS_IN_REGISTERS
#undef FATOPS_IN_SHARED
#undef FATOPS_NAMES_128
#undef FATOPS_NAMES_112
#undef FATOPS_NAMES_96
#undef FATOPS_NAMES_80
#undef FATOPS_NAMES_64
#undef FATOPS_NAMES_48
#undef FATOPS_NAMES_32
#undef FATOPS_NAMES_16
#undef FATOPS_SUMS_64
#undef FATOPS_SUMS_16
#undef FATOPS_SUMS_4

}  // namespace fatops::detail::ptx
