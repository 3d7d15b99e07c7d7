// One allocation for all that a frame needs between its maps and its outputs.
//
// The frame goes through its steps twice. The first time it launches nothing, and the arena only notes how large each
// block is and in which steps it is used. So the plan cannot disagree with the use: the same code states both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "fatops/view.h"

namespace fatops::detail::network {

class Arena {
 public:
  // The caller names `blocks` of them by number. Each step also has a block of workspace.
  // `pool` holds the frame's maps. Blocks move into it after the last step that reads those.
  Arena(size_t blocks, const View& pool) : blocks_(blocks), named_(blocks), pool_(pool) {}

  // Keeps the maps alive up to the current step.
  void use_pool() { last_pool_step_ = step_; }

  // Keeps a block alive up to the current step. While planning, the address has the right alignment and no memory.
  void* use(size_t block, int64_t bytes);

  // Ends the current step. While planning, it needs `bytes` of workspace.
  void plan_step(int64_t bytes);
  // Ends it afterwards. Its workspace is the widest gap between the blocks that are alive.
  struct Workspace {
    void* data;
    int64_t bytes;
    int64_t spare_bytes;  // Of those, the ones beyond what it needs.
  };
  Workspace take_step();

  // Gives each block the lowest offset at which it meets no block that is alive with it, from the largest down.
  // Returns the bytes that they take beyond the pool.
  int64_t place();
  // Ends the planning.
  void start(void* memory);
  bool is_planning() const { return is_planning_; }

 private:
  struct Block {
    int64_t bytes = 0;
    int64_t offset = 0;
    int first_step = -1;
    int last_step = -1;
  };

  // The offsets count through the pool, and then on through the arena's own memory.
  void* address_of(int64_t offset) const;

  std::vector<Block> blocks_;
  std::vector<Block> by_offset_;  // Those that have been placed.
  size_t named_;
  View pool_;
  int last_pool_step_ = -1;
  int step_ = 0;
  bool is_planning_ = true;
  uintptr_t base_ = 0;
};

}  // namespace fatops::detail::network
