#include "block.h"

#include <cstdio>
#include <memory>

#include "cuda_runtime.h"
#include "fiber.h"

namespace fatops::emulator {
namespace {

enum class State { ready, at_collective, at_barrier, watching, returned };

struct Collective {
  const char* instruction;
  unsigned mask;
  const void* value;
  size_t bytes;

  bool matches(const Collective& other) const {
    return mask == other.mask && bytes == other.bytes &&
           (instruction == other.instruction || std::strcmp(instruction, other.instruction) == 0);
  }
};

struct Copy {
  void* to;
  size_t bytes;
  int group;
  std::array<char, 16> data;
};

struct Thread {
  dim3 index;
  int lane = 0;
  State state = State::ready;
  std::unique_ptr<Fiber> fiber;
  Collective collective{};
  Gathered<void> gathered{};
  Site barrier{};
  bool vote = false;
  const uint32_t* watched = nullptr;
  uint32_t last_seen = 0;
  std::vector<Copy> copies;
  int committed_groups = 0;
};

constexpr size_t kMaxValueBytes = 64;

const Launch* current = nullptr;
Thread* running = nullptr;
Votes votes;
std::vector<std::unique_ptr<Fiber>> idle_fibers;

void select(Thread& thread) {
  running = &thread;
  threadIdx = thread.index;
}

void wait_as(State state) {
  running->state = state;
  running->fiber->pause();
}

void serve_threads() {
  for (;;) {
    current->body();
    wait_as(State::returned);
  }
}

void resume(Thread& thread) {
  if (thread.fiber == nullptr) {
    if (idle_fibers.empty()) idle_fibers.push_back(std::make_unique<Fiber>(serve_threads));
    thread.fiber = std::move(idle_fibers.back());
    idle_fibers.pop_back();
  }
  select(thread);
  thread.fiber->resume();
  if (thread.state == State::returned) idle_fibers.push_back(std::move(thread.fiber));
}

// Completes the collective at which `leader` waits, if all of its lanes have come.
bool complete_collective(Thread* warp, int lanes, const Thread& leader) {
  // Every lane that is let go runs before the next ones are, so one table for each leader is enough.
  alignas(16) static char tables[kLanes][kLanes * kMaxValueBytes];
  const Collective& collective = leader.collective;
  unsigned present = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    if ((collective.mask >> lane & 1) == 0 || warp[lane].state == State::returned) continue;
    if (warp[lane].state != State::at_collective || !warp[lane].collective.matches(collective)) return false;
    present |= 1U << lane;
  }
  char* table = tables[leader.lane];
  for (int lane = 0; lane < lanes; ++lane) {
    if ((present >> lane & 1) == 0) continue;
    // Not memcpy, which ASan intercepts at several times the cost.
    const auto* value = static_cast<const volatile char*>(warp[lane].collective.value);
    for (size_t byte = 0; byte < collective.bytes; ++byte) table[lane * collective.bytes + byte] = value[byte];
    warp[lane].gathered = {table, present};
    warp[lane].state = State::ready;
  }
  return true;
}

bool is_watching(const Thread& thread) { return thread.state == State::watching; }

// Until each lane has returned, has reached a barrier, or waits for a word to change.
void run_warp(Thread* warp, int lanes) {
  for (bool moved = true; moved;) {
    for (int step = 0; step < lanes; ++step) {
      Thread& thread = warp[current->reversed ? lanes - 1 - step : step];
      if (thread.state == State::ready) resume(thread);
    }
    moved = false;
    for (int lane = 0; lane < lanes; ++lane) {
      if (warp[lane].state == State::at_collective) moved |= complete_collective(warp, lanes, warp[lane]);
    }
  }
  if (std::any_of(warp, warp + lanes, is_watching)) return;
  for (int lane = 0; lane < lanes; ++lane) {
    if (warp[lane].state != State::at_collective) continue;
    select(warp[lane]);
    std::fprintf(stderr, "emulator: waiting at %s with mask %08x\n", running->collective.instruction,
                 running->collective.mask);
    fault("deadlock: every lane of a mask must reach the same instruction with the same mask");
  }
}

// False if no thread waits for a word to change.
bool wake_watchers(std::vector<Thread>& threads) {
  const auto first = std::find_if(threads.begin(), threads.end(), is_watching);
  if (first == threads.end()) return false;
  bool has_woken = false;
  for (Thread& thread : threads) {
    if (!is_watching(thread) || *thread.watched == thread.last_seen) continue;
    thread.state = State::ready;
    has_woken = true;
  }
  select(*first);
  require(has_woken, "deadlock: a thread waits for a signal that no thread of its block will give");
  return true;
}

// False if every thread has returned.
bool complete_barrier(std::vector<Thread>& threads) {
  votes = {0, 0};
  Site first{};
  for (Thread& thread : threads) {
    if (thread.state == State::returned) continue;
    if (votes.threads++ == 0) first = thread.barrier;
    const auto [file, line] = thread.barrier;
    if (line != first.line || (file != first.file && std::strcmp(file, first.file) != 0)) {
      select(thread);
      std::fprintf(stderr, "emulator: waiting at %s:%d and at %s:%d\n", first.file, first.line, file, line);
      fault("deadlock: every thread of a block must reach the same barrier");
    }
    votes.in_favour += thread.vote ? 1 : 0;
    thread.state = State::ready;
  }
  return votes.threads > 0;
}

}  // namespace

void run_block(const Launch& launch) {
  current = &launch;
  for (const Region& region : launch.kernel.static_shared) poison(region.data, region.bytes);
  poison(launch.dynamic_shared.data, launch.dynamic_shared.bytes);
  const int count = static_cast<int>(blockDim.x * blockDim.y * blockDim.z);
  static std::vector<Thread> threads;
  threads.clear();
  threads.resize(count);
  for (int index = 0; index < count; ++index) {
    threads[index].index = {index % blockDim.x, index / blockDim.x % blockDim.y, index / blockDim.x / blockDim.y};
    threads[index].lane = index % kLanes;
  }
  const int warps = (count + kLanes - 1) / kLanes;
  do {
    for (int step = 0; step < warps; ++step) {
      const int first = kLanes * (launch.reversed ? warps - 1 - step : step);
      run_warp(&threads[first], std::min(kLanes, count - first));
    }
  } while (wake_watchers(threads) || complete_barrier(threads));
  running = nullptr;
}

void print_running_thread() {
  if (running == nullptr) return;
  std::fprintf(stderr, "emulator: in thread %u of %u, block %u of %u, %s order, of %s\n", threadIdx.x, blockDim.x,
               blockIdx.x, gridDim.x, current->reversed ? "reverse" : "forward", current->kernel.name.c_str());
}

int lane() { return running->lane; }
void* dynamic_shared() { return current->dynamic_shared.data; }

bool is_shared(const void* data, size_t bytes) {
  const auto holds = [&](const Region& region) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(region.data);
    return offset <= region.bytes && bytes <= region.bytes - offset;
  };
  const std::vector<Region>& variables = current->kernel.static_shared;
  return holds(current->dynamic_shared) || std::any_of(variables.begin(), variables.end(), holds);
}

Votes meet_block(bool vote, Site site) {
  running->vote = vote;
  running->barrier = site;
  wait_as(State::at_barrier);
  return votes;
}

void wait_for_change(const uint32_t* word) {
  running->watched = word;
  running->last_seen = *word;
  wait_as(State::watching);
}

Gathered<void> meet_warp(const char* instruction, unsigned mask, const void* value, size_t bytes) {
  require((mask >> lane() & 1) != 0, "a lane must be in its own mask");
  require(bytes <= kMaxValueBytes, "a lane can bring at most 64 bytes to a collective");
  running->collective = {instruction, mask, value, bytes};
  wait_as(State::at_collective);
  return running->gathered;
}

void start_copy(void* to, size_t bytes, const void* from, size_t source_bytes) {
  Copy copy{to, bytes, running->committed_groups, {}};
  require(source_bytes <= bytes && bytes <= copy.data.size(), "cp.async must read no more than it writes, at most 16");
  require(is_aligned(to, bytes) && is_aligned(from, bytes), "the addresses of cp.async must be aligned to its size");
  require(is_shared(to, bytes) && !is_shared(from, 1), "cp.async must copy from global to shared memory");
  std::memcpy(copy.data.data(), from, source_bytes);
  poison(to, bytes);
  running->copies.push_back(copy);
}

void commit_copies() { ++running->committed_groups; }

void wait_for_copies(int pending_groups) {
  std::vector<Copy>& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < running->committed_groups - pending_groups; ++copy) {
    std::memcpy(copy->to, copy->data.data(), copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace fatops::emulator
