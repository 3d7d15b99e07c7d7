// The GPU images in anyone's binary, and the one that the driver would take. None of this needs a GPU or a toolkit.
#pragma once

#include "fatops/image.h"

namespace fatops {

/// The images of one translation unit. The driver needs a usable image in every fatbin that has kernels.
struct FatbinReport {
  ImageList images;
  int32_t ptx_version = 0;  ///< 88 for PTX ISA 8.8, which the driver must know; 0 with no PTX.
  bool has_kernels = true;  ///< Also true where the code cannot be unpacked.
};

/// Receives each fatbin, and the caller's `user` pointer. It must not throw.
using FatbinVisitor = void (*)(const FatbinReport& fatbin, void* user);

/// Receives each library's name, and the caller's `user` pointer. It must not throw.
using LibraryVisitor = void (*)(const char* name, void* user);

/// Visits the fatbins in the bytes of a shared library, program, object, static library, fatbin or cubin,
/// built for Linux (64-bit ELF) or for Windows (PE and COFF).
/// The bytes need not be trusted: malformed ones give `Code::invalid_argument`, possibly after some visits.
FATOPS_API Status for_each_fatbin(const void* file, size_t size, FatbinVisitor visit, void* user);

/// Visits the shared libraries that an ELF file names as needed.
FATOPS_API Status for_each_needed_library(const void* file, size_t size, LibraryVisitor visit, void* user);

/// Sets `*index` to the one of `names` ("sm_90a", "compute_80") that the driver takes for a GPU of `capability`
/// (86 for 8.6), or to -1 if none is sure to fit. Machine code never counts across a Jetson and another GPU.
FATOPS_API Status choose_image(const char* const* names, int32_t count, int32_t capability, int32_t* index);

/// Checks `selected_image` by launching a kernel from `op`'s module on a GPU, and waiting for what it writes.
/// Unlike the rest of this header it needs that GPU, and must not be called during graph capture.
FATOPS_API Status confirm_image(Operator op, Device device);

/// The toolkit that built this library, which sets the driver that it needs: 12090 for CUDA 12.9, 0 without CUDA.
FATOPS_API int32_t cuda_toolkit_version();

}  // namespace fatops
