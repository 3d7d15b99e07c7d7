#include "sparse_network/arena.h"

#include <algorithm>

#include "base/error.h"
#include "core/numeric.h"
#include "sparse_network/supplies.h"

namespace fatops::detail::network {
namespace {

constexpr int kMaxBlockBits = 44;

}  // namespace

void* Arena::use(size_t block, int64_t bytes) {
  Block& entry = blocks_[block];
  if (!is_planning_) return address_of(entry.offset);
  if (bytes >> kMaxBlockBits != 0) fail(Code::out_of_memory, "one array of this frame would take ", bytes, " bytes");
  entry = {round_up(bytes, kBlockAlignment), 0, entry.first_step < 0 ? step_ : entry.first_step, step_};
  return reinterpret_cast<void*>(static_cast<uintptr_t>(block + 1) << kMaxBlockBits);
}

void Arena::plan_step(int64_t bytes) {
  blocks_.emplace_back();
  use(blocks_.size() - 1, bytes);
  ++step_;
}

Arena::Workspace Arena::take_step() {
  const Block& own = blocks_[named_ + step_];
  Block widest = own;
  int64_t free_from = 0;
  for (const Block& block : by_offset_) {
    const bool is_own = block.offset == own.offset && block.bytes == own.bytes && own.bytes > 0;
    if (block.first_step > step_ || block.last_step < step_ || is_own) continue;
    if (block.offset - free_from > widest.bytes) widest = {block.offset - free_from, free_from};
    free_from = std::max(free_from, block.offset + block.bytes);
  }
  ++step_;
  return {address_of(widest.offset), widest.bytes, widest.bytes - own.bytes};
}

void* Arena::address_of(int64_t offset) const {
  if (offset < pool_.count()) return static_cast<char*>(pool_.data) + offset;
  return reinterpret_cast<void*>(base_ + (offset - pool_.count()));
}

int64_t Arena::place() {
  std::vector<Block*> by_size;
  for (Block& block : blocks_) {
    if (block.bytes > 0) by_size.push_back(&block);
  }
  std::sort(by_size.begin(), by_size.end(),
            [](const Block* a, const Block* b) { return a->bytes != b->bytes ? a->bytes > b->bytes : a < b; });
  // The second has no bytes, and keeps any block from lying across the pool's end.
  by_offset_ = {{pool_.count(), 0, -1, last_pool_step_}, {0, pool_.count(), -1, step_}};
  by_offset_.reserve(by_size.size() + 3);
  int64_t end = pool_.count();
  for (Block* block : by_size) {
    for (const Block& other : by_offset_) {
      if (other.offset >= block->offset + block->bytes) break;
      if (other.first_step <= block->last_step && block->first_step <= other.last_step)
        block->offset = std::max(block->offset, other.offset + other.bytes);
    }
    by_offset_.insert(std::upper_bound(by_offset_.begin(), by_offset_.end(), *block,
                                       [](const Block& a, const Block& b) { return a.offset < b.offset; }),
                      *block);
    end = std::max(end, block->offset + block->bytes);
  }
  by_offset_.push_back({0, end, -1, step_});
  return end - pool_.count() + kBlockAlignment;
}

void Arena::start(void* memory) {
  base_ = round_up(reinterpret_cast<uintptr_t>(memory), kBlockAlignment);
  step_ = 0;
  is_planning_ = false;
}

}  // namespace fatops::detail::network
