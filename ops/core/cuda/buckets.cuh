// Groups items by a key and keeps their order, which turns a scatter into a bit-repeatable gather.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/cuda/sort.cuh"

namespace fatops::detail {

class Buckets {
 public:
  // What a kernel fills before `run`: every item must be put once. The bucket after the last holds the unwanted ones.
  struct Entries {
    uint32_t* keys;
    int32_t* items;

    __device__ __forceinline__ void put(int item, int bucket) const {
      keys[item] = bucket;
      items[item] = item;
    }
  };

  // Bucket b holds `items[starts[b]]` up to, but without, `items[starts[b + 1]]`.
  struct Contents {
    const int32_t* starts;
    const int32_t* items;
  };

  // Reserves workspace, so it belongs before `Call::start`.
  Buckets(Call& call, int items, int buckets);

  Entries entries() const { return {sort_.keys(), sort_.values()}; }
  Contents run(const Call& call) const;

 private:
  int item_count_;
  int bucket_count_;
  PairSort sort_;
  int32_t* starts_;
  int32_t* items_;
};

}  // namespace fatops::detail
