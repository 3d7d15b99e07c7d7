// Furthest point sampling, in one launch.
//
// A team of blocks holds a cloud in its registers. Each pick depends on the last, so the time is the latency of finding
// the furthest point of all, and the kernel saves most of those searches. In a round, every block offers its furthest
// point and a bound on its others. Distances only fall. So sampling can go on among these candidates alone, exactly,
// for as long as the best of them is beyond every bound, and each warp does that for itself with no barrier.
#include "points/plan.h"
#include "points/team.cuh"

namespace fatops::detail::points {
namespace {

constexpr int kCandidatesPerLane = kMostTeamBlocks / kWarpSize;
static_assert(kLeastSamplingThreads >= kMostTeamBlocks, "a thread receives one letter");

// Points in registers, with their distances from the picks.
template <int Count>
struct Held {
  Key keys[Count];
  Point points[Count];

  __device__ __forceinline__ void apply(const Point& pick) {
#pragma unroll
    for (int at = 0; at < Count; ++at) {
      const float distance = fminf(distance_of(keys[at]), squared_distance(points[at], pick));
      keys[at] = Key{__float_as_uint(distance)} << 32 | static_cast<uint32_t>(keys[at]);
    }
  }

  __device__ __forceinline__ Candidate furthest() const {
    Candidate best{keys[0], points[0], 0};
#pragma unroll
    for (int at = 1; at < Count; ++at) best.consider(keys[at], points[at]);
    return best;
  }
};

// The picks of one round. Lane i of each warp has pick i.
struct Picks {
  Point own;
  int count;
};

// Applies a round's picks to the points from `first` on, for which the team has no registers.
__device__ __forceinline__ void visit_rest(const Point* cloud, float* distances, int count, int first, const Team& team,
                                           const Picks& picks, bool is_first_round, Candidate& best) {
  const int warp_start = first + (team.rank * block_size() + block_warp() * kWarpSize) * kRestPerThread;
  FATOPS_KEEP_LOOP
  for (int start = warp_start; start < count; start += team.members * block_size() * kRestPerThread) {
    Held<kRestPerThread> rest;
#pragma unroll
    for (int at = 0; at < kRestPerThread; ++at) {
      const int index = start + at * kWarpSize + warp_lane();
      rest.points[at] = cloud[min(index, count - 1)];
      rest.keys[at] =
          index < count ? key_of(is_first_round ? first_distance(rest.points[at]) : distances[index], index) : 0;
    }
    FATOPS_KEEP_LOOP
    for (int pick = 0; pick < picks.count; ++pick) rest.apply(from_lane(picks.own, pick));
#pragma unroll
    for (int at = 0; at < kRestPerThread; ++at) {
      const int index = start + at * kWarpSize + warp_lane();
      if (index < count) distances[index] = distance_of(rest.keys[at]);
      best.consider(rest.keys[at], rest.points[at]);
    }
  }
}

// Lives in shared memory.
class Offers {
 public:
  // For the whole block. Collects the team's candidates, or if the block is alone its warps', and returns their number.
  __device__ __forceinline__ int collect(Candidate own, const Team& team, Post* post, int round) {
    const int warps = block_size() / kWarpSize;
    if (own.merge_warp()) of_warps_[block_warp()] = own;
    __syncthreads();
    if (block_warp() == 0) {
      Candidate offer = warp_lane() < warps ? of_warps_[warp_lane()] : Candidate{};
      if (team.members == 1) {
        collected_[warp_lane()] = offer;
      } else if (offer.merge_warp()) {
        team.send(post, round, offer);
      }
      __syncwarp();  // Before sm_70, lanes that began to wait would hold up the one that sends.
    }
    if (team.members > 1 && block_thread() < team.members) {
      collected_[threadIdx.x] = Team::receive(post, round, block_thread());
    }
    __syncthreads();
    return team.members > 1 ? team.members : warps;
  }

  __device__ __forceinline__ const Candidate& operator[](int index) const { return collected_[index]; }

 private:
  Candidate of_warps_[kMostSamplingThreads / kWarpSize];
  Candidate collected_[kMostTeamBlocks];
};

// Picks among the `offered` candidates for as long as no other point could come first, and at most `most` times.
// `output` is null in all threads but one.
template <int PerLane>
__device__ __forceinline__ Picks pick_among(const Offers& offers, int offered, int most, Held<kPointsPerThread>& own,
                                            int32_t* output) {
  Held<PerLane> candidates;
  float others = 0;
#pragma unroll
  for (int at = 0; at < PerLane; ++at) {
    const Candidate offer = at * kWarpSize + warp_lane() < offered ? offers[at * kWarpSize + warp_lane()] : Candidate{};
    candidates.keys[at] = offer.key, candidates.points[at] = offer.point;
    others = fmaxf(others, offer.others);
  }
  others = warp_furthest(others);
  Picks picks{};
  Candidate best = candidates.furthest();
  Key top = warp_greatest(best.key);
  do {
    const Point pick = from_lane(best.point, static_cast<int>(top & kSpareMask));
    if (output != nullptr) output[picks.count] = index_of(top);
    if (warp_lane() == picks.count) picks.own = pick;
    candidates.apply(pick);
    best = candidates.furthest();
    top = warp_greatest(best.key);
    own.apply(pick);
  } while (++picks.count < most && distance_of(top) > others);
  return picks;
}

// `distances` is [batch, count], for the points that are not in registers.
__global__ void __launch_bounds__(kMostSamplingThreads)
    sample_kernel(const Sampling problem, int team_blocks, Post* posts, float* distances) {
  __shared__ Team joined;
  __shared__ Offers offers;
  const int item = static_cast<int>(blockIdx.x) / team_blocks;
  Post* post = team_blocks > 1 ? posts + item : nullptr;
  if (threadIdx.x == 0) joined = Team::join(post, team_blocks);
  __syncthreads();
  const Team team = joined;
  if (team.members == 0) return;

  // Points are dealt to the blocks in turn. Neighbours are about equally far, and in one block would bound each other.
  const Point* cloud = problem.cloud(item);
  Held<kPointsPerThread> own;
#pragma unroll
  for (int at = 0; at < kPointsPerThread; ++at) {
    const int index = (at * block_size() + block_thread()) * team.members + team.rank;
    own.points[at] = cloud[min(index, problem.count - 1)];
    own.keys[at] = index < problem.count ? key_of(first_distance(own.points[at]), index) : 0;
  }
  const int held = kPointsPerThread * block_size() * team.members;
  const bool writes = team.rank == 0 && threadIdx.x == 0;
  int32_t* output = problem.picks_of(item);
  if (writes) output[0] = 0;
  Picks picks{cloud[0], 1};
  own.apply(picks.own);

  FATOPS_KEEP_LOOP
  for (int round = 0, done = 1; done < problem.picks; ++round, done += picks.count) {
    Candidate best = own.furthest();
    visit_rest(cloud, distances + int64_t{item} * problem.count, problem.count, held, team, picks, round == 0, best);
    const int offered = offers.collect(best, team, post, round), most = min(problem.picks - done, kWarpSize);
    int32_t* next = writes ? output + done : nullptr;
    picks = offered <= kWarpSize ? pick_among<1>(offers, offered, most, own, next)
                                 : pick_among<kCandidatesPerLane>(offers, offered, most, own, next);
  }
}

}  // namespace

void sample_cuda(const Sampling& problem, Call& call) {
  const auto [team_blocks, threads] = plan_sampling(problem, call.gpu(), call.refusals());
  const int64_t teams = team_blocks > 1 ? problem.batch : 0;
  auto* posts = call.scratch<Post>(teams);
  auto* distances = call.scratch<float>(int64_t{problem.batch} * problem.count);
  if (!call.start(team_blocks > 1 ? "teams" : "blocks")) return;
  fill_bytes(call, posts, 0, teams * static_cast<int64_t>(sizeof(Post)));
  launch(call, sample_kernel, {int64_t{problem.batch} * team_blocks, threads}, problem, team_blocks, posts, distances);
}

}  // namespace fatops::detail::points
