// Apart from the CPU kernels, which may share no template of the standard library between their instruction sets.
#include <algorithm>

#include "boxes/problem.h"

namespace fatops::detail::boxes {

void rank_on_host(const Suppression& problem, uint64_t* keys) {
  for (int index = 0; index < problem.count; ++index) {
    keys[index] = problem.scores != nullptr ? problem.key(index) : index;
  }
  if (problem.scores != nullptr) std::sort(keys, keys + problem.count);
  for (int rank = 0; rank < problem.count; ++rank) problem.place(static_cast<int>(keys[rank] & UINT32_MAX), rank);
}

}  // namespace fatops::detail::boxes
