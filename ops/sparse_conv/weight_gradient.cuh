// The gradients of the weight and the bias. The constructor reserves their workspace.
#pragma once

#include "sparse_conv/tensor_kernels.cuh"

namespace fatops::detail::convolution {

class WeightGradient {
 public:
  WeightGradient(const WeightProblem& problem, Call& call);

  // `cut` must be the first of the chain. The features' gradient may come between the two, and the pieces then fill the
  // multiprocessors that its last tiles leave idle.
  void cut(const Call& call, PdlChain& chain) const;
  void run(const Call& call, PdlChain& chain, bool follows_gather) const;

 private:
  const WeightProblem& problem_;
  WeightTiles tiles_;
  int pieces_ = 0;
  int row_groups_ = 0;
  void* partials_ = nullptr;
  int* piece_starts_ = nullptr;
  void* bias_partials_ = nullptr;
};

}  // namespace fatops::detail::convolution
