// Blocks that sample one cloud together, and exchange a candidate each round without a launch.
#pragma once

#include "points/candidates.cuh"
#include "points/tuning.h"

namespace fatops::detail::points {

// Every word has the round in its spare bits, so a reader needs no flag and a writer no fence.
struct alignas(32) Letter {
  Key words[4];
};

// A team's part of the workspace, which starts as zeros.
struct Post {
  unsigned arrivals;
  unsigned members;
  Letter letters[2][kMostTeamBlocks];  // A block can be one round ahead of another, and no more.
};

class Team {
 public:
  // For one thread of each of the `launched` blocks.
  //
  // Blocks may wait for each other only if all are running, which a launch does not promise. So the first to arrive
  // waits briefly and then closes the list, and a block that comes later has no part. This is the occupancy discovery
  // of Sorensen et al., "Portable inter-workgroup barrier synchronisation for GPUs" (2016).
  static __device__ __forceinline__ Team join(Post* post, int launched) {
    constexpr unsigned kClosed = 1U << 30;
    if (launched == 1) return {0, 1};
    volatile Post* watched = post;
    const unsigned rank = atomicAdd(&post->arrivals, 1);
    unsigned members = 0;
    if (rank == 0) {
      FATOPS_KEEP_LOOP
      for (int poll = 0; poll < kArrivalPolls && watched->arrivals < static_cast<unsigned>(launched);) ++poll;
      watched->members = members = atomicOr(&post->arrivals, kClosed);
    }
    while (members == 0 && rank < kClosed) members = watched->members;
    return {static_cast<int>(rank), static_cast<int>(members)};
  }

  __device__ __forceinline__ void send(Post* post, int round, const Candidate& candidate) const {
    volatile Key* words = post->letters[round & 1][rank].words;
    const Key tag = tag_of(round);
    const auto word = [tag](float high) { return Key{__float_as_uint(high)} << 32 | tag; };
    words[0] = candidate.key | tag;
    words[1] = word(candidate.point.x) | (__float_as_uint(candidate.others) & ~kSpareMask);
    words[2] = word(candidate.point.y);
    words[3] = word(candidate.point.z);
  }

  static __device__ __forceinline__ Candidate receive(const Post* post, int round, int sender) {
    const volatile Key* words = post->letters[round & 1][sender].words;
    const Key tag = tag_of(round);
    Key key = 0, x = 0, y = 0, z = 0;
    do {
      key = words[0], x = words[1], y = words[2], z = words[3];
    } while ((((key ^ tag) | (x ^ tag) | (y ^ tag) | (z ^ tag)) & kSpareMask) != 0);
    // The bound has lost its last bits, and so is rounded up.
    const auto others = __uint_as_float(static_cast<uint32_t>(x | kSpareMask));
    return {key & ~kSpareMask, {distance_of(x), distance_of(y), distance_of(z)}, others};
  }

  int rank;
  int members;  // 0 for a block that came too late.

 private:
  static __device__ __forceinline__ Key tag_of(int round) { return 1 + (round & 2); }
};

}  // namespace fatops::detail::points
