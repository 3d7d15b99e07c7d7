// One allocation for all that a frame needs between its maps and its outputs.
//
// The frame goes through its steps twice. The first time it launches nothing, and the arena only notes how large each
// block is and in which steps it is used. So the plan cannot disagree with the use: the same code states both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fatops::detail::network {

class Arena {
 public:
  // The caller names `blocks` of them by number. Each step also has a block of workspace.
  explicit Arena(size_t blocks) : blocks_(blocks), named_(blocks) {}

  // Keeps a block alive up to the current step. While planning, the address has the right alignment and no memory.
  void* use(size_t block, int64_t bytes);

  // Ends the current step. While planning, it needs `bytes` of workspace.
  void plan_step(int64_t bytes);
  // Ends it afterwards, and returns that workspace.
  struct Workspace {
    void* data;
    size_t bytes;
  };
  Workspace take_step();

  // Gives each block the lowest offset at which it meets no block that is alive with it, from the largest down.
  // Returns the bytes that all of them take.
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

  std::vector<Block> blocks_;
  size_t named_;
  int step_ = 0;
  bool is_planning_ = true;
  uintptr_t base_ = 0;
};

}  // namespace fatops::detail::network
