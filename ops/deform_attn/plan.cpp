#include "deform_attn/plan.h"

#include "deform_attn/tuning.h"

namespace fatops::detail::deform_attn {
namespace {

const Variant kAtOnce{"at_once"};
const Variant kFewQueries{"few_queries"};  // Those that are too few for `many_queries` to be faster.
const Variant kManyQueries{"many_queries"};
const Variant kWindow{"window"};
const Variant kByCell{"by_cell"};
const Variant kByOwner{"by_owner"};
const Variant kHeadDim32{"usual_heads"};

const char* obstacle_to_head_dim_32(const Problem& problem) {
  if (problem.channels != 32) return "it needs heads of 32 channels";
  if (problem.dtype == DType::f64) return "it does not take fp64";
  if (problem.dtype != DType::f32 && problem.heads % 2 != 0) return "in 16 bits it needs an even number of heads";
  if (problem.items() == 0 || problem.pixels == 0 || problem.points == 0) return "the operands are empty";
  constexpr int64_t kVectorsOfAHead = 8;
  const int64_t vectors = problem.batch * problem.heads * greater(problem.pixels, problem.queries) * kVectorsOfAHead;
  if (vectors > INT32_MAX || problem.items() * problem.points > INT32_MAX) return "it needs indices that fit 31 bits";
  return nullptr;
}

const char* obstacle_to_many_queries(const Problem& problem) {
  if (const char* obstacle = obstacle_to_head_dim_32(problem)) return obstacle;
  if (!problem.has_plain_samples()) return "it needs bilinear samples with locations and weights in fp32";
  for (int level = 0; level < problem.level_count; ++level) {
    if (problem.levels[level].points % 4 != 0) return "it needs a multiple of 4 points on each level";
  }
  return problem.pixels < 4 || problem.pixels > 1 << kManyQueriesPixelBits ? "it needs from 4 to 2^20 pixels" : nullptr;
}

bool has_one_dtype(const Problem& problem) {
  return problem.locations.dtype == problem.dtype && problem.weights.dtype == problem.dtype;
}

const char* obstacle_to_window(const Problem& problem) {
  const Level& level = problem.levels[0];
  if (problem.dtype == DType::f64) return "it does not take fp64";
  if (!has_one_dtype(problem)) return "it needs operands of one dtype";
  if (problem.channels % kSliceChannels != 0) return "it needs groups of a multiple of 16 channels";
  if (problem.items() == 0 || level.height < 2 || level.width < 2) return "it needs a map of at least 2 x 2";
  if (problem.pixels > 1 << 24) return "it needs a map of at most 2^24 pixels";
  const int64_t slices =
      problem.batch * greater(problem.pixels, problem.queries) * (problem.pixel_pitch() / kSliceChannels);
  return slices > INT32_MAX / 2 ? "it needs indices that fit 31 bits" : nullptr;
}

// Each pixel's first link, the entries, and for ordered lists a second link for each entry.
int64_t owner_shared_bytes(const Problem& problem, bool ordered) {
  return by_owner::kRangePixels * int64_t{sizeof(uint32_t)} +
         4 * most_level_samples(problem) * (kOwnerEntryBytes + (ordered ? 2 : 0));
}

const char* obstacle_to_wide_lanes(const Problem& problem) {
  if (problem.dtype == DType::f64) return "it does not take fp64";
  return problem.channels % kBackwardLaneChannels == 0 ? nullptr : "it needs heads of a multiple of 4 channels";
}

const char* obstacle_to_owners(const Problem& problem, bool deterministic, const Gpu& gpu) {
  if (const char* obstacle = obstacle_to_wide_lanes(problem)) return obstacle;
  if (4 * most_level_samples(problem) > kMostOwnerEntries) return "it needs at most 8192 samples of a head on a level";
  if (owner_shared_bytes(problem, deterministic) + kLevelTableBytes > gpu.shared_bytes_per_block)
    return "a level's samples do not fit this GPU's shared memory";
  return nullptr;
}

const char* obstacle_to_cells(const Problem& problem, bool deterministic) {
  if (deterministic) return "it is not deterministic";
  if (const char* obstacle = obstacle_to_wide_lanes(problem)) return obstacle;
  if (problem.channels == 0) return "the operands are empty";
  if (problem.channels > 32 * kBackwardLaneChannels) return "it needs heads of at most 128 channels";
  if (problem.window && !has_one_dtype(problem)) return "it needs operands of one dtype";
  return most_level_samples(problem) > INT32_MAX ? "it needs indices that fit 31 bits" : nullptr;
}

bool is_small(const Problem& problem, const Gpu& gpu) {
  return problem.items() * problem.points <= gpu.multiprocessors * at_once::kMostSamplesPerSm &&
         problem.batch * problem.pixels * problem.pixel_pitch() <=
             at_once::most_zeroed_elements(problem.dtype == DType::f32);
}

const char* obstacle_to_one_launch(const Problem& problem, bool deterministic, const Gpu& gpu) {
  if (deterministic) return "it is not deterministic";
  if (gpu.image.arch < by_query::kFirstArchToBeatOwners) return "it needs the vector atomics of sm_90";
  if (const char* obstacle = obstacle_to_wide_lanes(problem)) return obstacle;
  return problem.channels > 32 * kBackwardLaneChannels ? "it needs heads of at most 128 channels" : nullptr;
}

bool atomics_beat_owners(const Problem& problem, bool deterministic, const Gpu& gpu) {
  return problem.dtype == DType::f32 && !deterministic && gpu.image.arch >= by_query::kFirstArchToBeatOwners &&
         problem.batch * problem.pixels * problem.pixel_pitch() <= by_query::kMostZeroedElements &&
         problem.items() * problem.points <= by_query::kMostSampleChannels / greater(problem.channels, 1);
}

}  // namespace

bool takes_head_dim_32(const Problem& problem, Refusals& refusals) {
  return refusals.admits(kHeadDim32, obstacle_to_head_dim_32(problem));
}

bool takes_many_queries(const Problem& problem, const Gpu& gpu, Refusals& refusals) {
  const bool are_few = problem.items() < gpu.multiprocessors * many_queries::kLeastItemsPerSm;
  return (!are_few || kFewQueries.is_skipped()) && refusals.admits(kManyQueries, obstacle_to_many_queries(problem));
}

bool takes_window_by_cell(const Problem& problem, Refusals& refusals) {
  return refusals.admits(kByCell, obstacle_to_cells(problem, false));
}

bool takes_window(const Problem& problem, Refusals& refusals) {
  return refusals.admits(kWindow, obstacle_to_window(problem));
}

ValueGradient choose_value_gradient(const Problem& problem, bool deterministic, const Gpu& gpu, Refusals& refusals) {
  if (problem.queries == 0 || problem.points == 0) return ValueGradient::by_query;
  if (!problem.window) {
    if (is_small(problem, gpu) && refusals.admits(kAtOnce, obstacle_to_one_launch(problem, deterministic, gpu)))
      return ValueGradient::at_once;
    if (refusals.admits(kByOwner, obstacle_to_owners(problem, deterministic, gpu)))
      return atomics_beat_owners(problem, deterministic, gpu) ? ValueGradient::by_query : ValueGradient::by_owner;
  }
  if (refusals.admits(kByCell, obstacle_to_cells(problem, deterministic))) return ValueGradient::by_cell;
  return deterministic ? ValueGradient::by_sort : ValueGradient::by_query;
}

int64_t most_level_samples(const Problem& problem) {
  int most = 0;
  for (int level = 0; level < problem.level_count; ++level) most = greater(most, problem.levels[level].points);
  return int64_t{problem.queries} * most;
}

// Takes the number of ranges that ends soonest, given that every range reads all of a level's samples.
OwnerPlan plan_owners(const Problem& problem, bool deterministic, const Gpu& gpu) {
  const int64_t planes = problem.batch * problem.heads;
  const double work = static_cast<double>(by_owner::work_of_a_pixel(problem.discrete)) * problem.pixels +
                      4.0 * problem.queries * problem.points;
  const double work_to_start = by_owner::kWorkOfABlock + static_cast<double>(most_level_samples(problem));
  const auto time = [&](int64_t ranges) {
    return static_cast<double>(ceil_div(planes * ranges, gpu.multiprocessors)) *
           (work / static_cast<double>(ranges) + work_to_start);
  };
  int64_t best = 1;
  for (int64_t waves = 1; waves <= by_owner::kMostWaves; ++waves) {
    const int64_t ranges = waves * gpu.multiprocessors / planes;
    if (ranges > 0 && time(ranges) < time(best)) best = ranges;
  }
  return {best, work / static_cast<double>(best), owner_shared_bytes(problem, deterministic)};
}

}  // namespace fatops::detail::deform_attn
