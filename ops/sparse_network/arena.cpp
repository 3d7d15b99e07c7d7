#include "sparse_network/arena.h"

#include <algorithm>

#include "base/error.h"
#include "core/numeric.h"

namespace fatops::detail::network {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int kMaxBlockBits = 44;

}  // namespace

void* Arena::use(size_t block, int64_t bytes) {
  Block& entry = blocks_[block];
  if (!is_planning_) return reinterpret_cast<void*>(base_ + entry.offset);
  if (bytes >> kMaxBlockBits != 0) fail(Code::out_of_memory, "one array of this frame would take ", bytes, " bytes");
  entry = {round_up(bytes, kAlignment), 0, entry.first_step < 0 ? step_ : entry.first_step, step_};
  return reinterpret_cast<void*>(static_cast<uintptr_t>(block + 1) << kMaxBlockBits);
}

void Arena::plan_step(int64_t bytes) {
  blocks_.emplace_back();
  use(blocks_.size() - 1, bytes);
  ++step_;
}

Arena::Workspace Arena::take_step() {
  const Block& block = blocks_[named_ + step_++];
  return {reinterpret_cast<void*>(base_ + block.offset), static_cast<size_t>(block.bytes)};
}

int64_t Arena::place() {
  std::vector<Block*> by_size;
  for (Block& block : blocks_) {
    if (block.bytes > 0) by_size.push_back(&block);
  }
  std::sort(by_size.begin(), by_size.end(),
            [](const Block* a, const Block* b) { return a->bytes != b->bytes ? a->bytes > b->bytes : a < b; });
  std::vector<Block> by_offset;
  by_offset.reserve(by_size.size());
  int64_t end = 0;
  for (Block* block : by_size) {
    for (const Block& other : by_offset) {
      if (other.offset >= block->offset + block->bytes) break;
      if (other.first_step <= block->last_step && block->first_step <= other.last_step)
        block->offset = std::max(block->offset, other.offset + other.bytes);
    }
    by_offset.insert(std::upper_bound(by_offset.begin(), by_offset.end(), *block,
                                      [](const Block& a, const Block& b) { return a.offset < b.offset; }),
                     *block);
    end = std::max(end, block->offset + block->bytes);
  }
  return end + kAlignment;
}

void Arena::start(void* memory) {
  base_ = round_up(reinterpret_cast<uintptr_t>(memory), kAlignment);
  step_ = 0;
  is_planning_ = false;
}

}  // namespace fatops::detail::network
