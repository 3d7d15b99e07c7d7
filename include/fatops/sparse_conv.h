// Sparse convolution over a kernel map:  output[r] = bias + sum over j of features[neighbors[r, j]] @ weight[j].
//
// The map decides whether it is submanifold, strided or transposed. Products are taken in `features`' dtype, to which
// `weight` is rounded, and summed in fp32 (fp64 for fp64). Every result is bit-repeatable. NaN and infinity reach only
// the results that depend on them: an absent neighbour is left out, not multiplied as 0.
//
// Features, residual and output may be ranges of columns of wider arrays, and are then used in place, so layers can
// write side by side into a concatenation. That is fastest if their rows start and end at multiples of 16 bytes.
#pragma once

#include "fatops/bias_act.h"
#include "fatops/coordinates.h"

namespace fatops {

/// Writes `output` [output rows, C_out] in the dtype of `features` [input rows, C_in].
/// `weight` [K, C_in, C_out] and the optional `bias` [C_out] have any floating-point dtype.
FATOPS_API Status sparse_conv(const View& features, const View& weight, const View& bias, const KernelMap& map,
                              const View& output, const Context& context);

/// The same, with max(0, ...) applied to each result.
FATOPS_API Status sparse_conv_relu(const View& features, const View& weight, const View& bias, const KernelMap& map,
                                   const View& output, const Context& context);

/// What is done to each sum before it is rounded and stored:  output = activation(sum + residual + bias).
/// With a batch norm folded into the weight and the bias, a whole layer of inference is one kernel.
struct Epilogue {
  View bias = {};                              ///< Optional [C_out], of any floating-point dtype.
  View residual = {};                          ///< Optional, in the shape and dtype of the output.
  Activation activation = Activation::linear;  ///< `linear`, `relu` or `lrelu`.
  double negative_slope = 0.01;                ///< Of `lrelu`.
};

/// The length of `SparseConvSchedule::tiles`.
constexpr int64_t kSparseConvScheduleSize = 4096;

/// What a caller that runs several layers over one map can do to speed them up on a GPU. The CPU ignores it.
struct SparseConvSchedule {
  /// Optional int32 [kSparseConvScheduleSize], filled by `schedule_sparse_conv`. It saves a launch in each layer that
  /// uses split-K. Such a layer also counts in it, so it serves one stream at a time.
  View tiles = {};
  /// For a map that is padded to a capacity: about how many output rows have neighbours, or 0 for all of them. It
  /// chooses the tiles, so it may change how sums are rounded, and any value gives right results.
  int64_t expected_rows = 0;
};

/// Fills `tiles` (see `SparseConvSchedule`) for the table that will be a map's `forward`.
FATOPS_API Status schedule_sparse_conv(const NeighborTable& table, const View& tiles, const Context& context);

/// `sparse_conv` with an epilogue. Given a packed weight and a schedule, and rows of whole 16 bytes, it is one launch.
FATOPS_API Status sparse_conv_fused(const View& features, const View& weight, const KernelMap& map,
                                    const Epilogue& epilogue, const SparseConvSchedule& schedule, const View& output,
                                    const Context& context);

/// The dense product of 1 x 1 convolutions and linear layers: `output` [rows, C_out] is the epilogue of
/// `features` [rows, C_in] @ `weight` [C_in, C_out]. Dtypes are as for `sparse_conv`.
FATOPS_API Status linear_rows(const View& features, const View& weight, const Epilogue& epilogue, const View& output,
                              const Context& context);

/// Copies `weight` [K, C_in, C_out] or [C_in, C_out] to `storage`, in the form that the forward kernels read in place
/// for features of `dtype` under this `context.allow_tf32`. `storage` is `weight.count()` elements of `dtype` on the
/// weight's device, aligned to 16 bytes.
///
/// `*packed` becomes an ordinary view of it, with the shape and values of `weight`. C_in is its contiguous axis where
/// the tensor cores of sm_80 and later will read it, and elsewhere it is row-major.
FATOPS_API Status pack_sparse_conv_weight(const View& weight, DType dtype, void* storage, View* packed,
                                          const Context& context);

/// Where the gradients go, each in the shape of its operand. Absent ones are not computed.
struct SparseConvGradients {
  View features;
  View weight;
  View bias;
};

/// Overwrites `gradients`, given `grad_output` [output rows, C_out].
FATOPS_API Status sparse_conv_backward(const View& features, const View& weight, const KernelMap& map,
                                       const View& grad_output, const SparseConvGradients& gradients,
                                       const Context& context);

}  // namespace fatops
