// The library's one sort. CUB's kernels are instantiated once, since every instance is compiled for every image.
#pragma once

#include "core/call.h"

namespace fatops::detail {

// A stable sort of int32 values by the low `key_bits` bits of their keys.
class PairSort {
 public:
  // Reserves workspace, so it belongs before `Call::start`.
  PairSort(Call& call, int64_t count, int key_bits);

  // A kernel must fill these just before `run`, which overwrites them.
  uint32_t* keys() const { return keys_; }
  int32_t* values() const { return values_; }

  // Sorts the first `count` pairs into `sorted_keys()` and `sorted_values`.
  void run(const Call& call, int64_t count, int32_t* sorted_values) const;
  const uint32_t* sorted_keys() const { return sorted_keys_; }

 private:
  void run_in_few_launches(const Call& call, int count, int32_t* sorted_values) const;

  int key_bits_;
  bool is_short_;
  uint32_t* keys_;
  uint32_t* sorted_keys_;
  int32_t* values_;
  size_t storage_bytes_ = 0;
  void* storage_ = nullptr;
};

}  // namespace fatops::detail
