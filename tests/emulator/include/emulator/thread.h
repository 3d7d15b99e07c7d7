// What a running CUDA thread can ask of the emulator. The intrinsics and the twin of ptx.cuh are built on this.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace fatops::emulator {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

// Fills memory that nothing has written: a NaN in every floating-point type, and an index far out of bounds.
constexpr uint16_t kPoison = 0x7ffb;
void poison(void* data, size_t bytes);

// Names the running thread and the broken `rule`, and aborts. Were it [[noreturn]], ASan would warn of the fiber's
// stack.
void fault(const char* rule);
inline void require(bool condition, const char* rule) {
  if (!condition) fault(rule);
}
inline bool is_aligned(const void* pointer, size_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

template <typename To, typename From>
To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

int lane();
void* dynamic_shared();
bool is_shared(const void* data, size_t bytes);

// A place in the source, which tells one barrier from another.
struct Site {
  const char* file;
  int line;
};

struct Votes {
  int in_favour;
  int threads;
};

// Waits for every thread of the block that has not returned.
Votes meet_block(bool vote, Site site);

// Lets the block's other threads run until one of them has changed `word`.
void wait_for_change(const uint32_t* word);

// What the lanes brought to a warp-wide instruction. Valid until this thread's next one.
template <typename T>
struct Gathered {
  const T* values;  // By lane.
  unsigned present;

  bool has(int source) const { return (present >> source & 1) != 0; }
};

// Waits for every lane of `mask` that has not returned. All must name the same `instruction`.
Gathered<void> meet_warp(const char* instruction, unsigned mask, const void* value, size_t bytes);

template <typename T>
Gathered<T> gather(const char* instruction, unsigned mask, const T& value) {
  const Gathered<void> gathered = meet_warp(instruction, mask, &value, sizeof(T));
  return {static_cast<const T*>(gathered.values), gathered.present};
}

// The `value` of each lane, for instructions that need the whole warp, such as mma, ldmatrix and movmatrix.
template <typename T>
const T* all_lanes(const char* instruction, const T& value) {
  const Gathered<T> gathered = gather(instruction, kAllLanes, value);
  require(gathered.present == kAllLanes, "a whole-warp instruction needs all 32 lanes");
  return gathered.values;
}

// An asynchronous copy poisons its destination at once, and lands only when its group is waited for.
void start_copy(void* to, size_t bytes, const void* from, size_t source_bytes);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace fatops::emulator
