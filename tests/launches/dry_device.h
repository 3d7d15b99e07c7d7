// A GPU that is only described. Its memory is never touched, so operands may have any size.
#pragma once

#include "core/gpu.h"

namespace fatops::launches {

// Set before the first call.
detail::Gpu& described_gpu();

inline bool is_cublas_installed = true;

// One line for each distinct launch: threads, dynamic shared bytes, whether more than 48 KB were asked for, kernel.
void print_launches();

}  // namespace fatops::launches
