// Operands with a copy on the host, and the comparisons that check results against them.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "fatops/array.h"

namespace fatops::bench {

using Random = std::mt19937;

/// The same sequence every time, so that runs compare and a failure can be repeated.
inline Random repeatable_random() { return {}; }  // NOLINT(bugprone-random-generator-seed)

/// A dense floating-point array on any device.
class Tensor {
 public:
  Tensor() = default;
  /// Filled with NaN, so that an element that an operator leaves unwritten fails its check.
  Tensor(DType dtype, Device device, const std::vector<int64_t>& sizes, bool channels_last = false);
  /// The same in the dtype, device, sizes and strides of `model`, which is dense.
  static Tensor like(const View& model);

  /// Sets the elements, in their order in memory. 16-bit dtypes must hold them exactly.
  Tensor& fill(std::vector<float> values);
  /// Sets the elements to random values in (-2, 2).
  Tensor& randomize(Random& random);
  /// A copy whose `host()` is up to date with the device.
  Tensor downloaded() const;

  const std::vector<float>& host() const { return host_; }
  /// The element of a 4-D array.
  double at(int64_t n, int64_t c, int64_t y, int64_t x) const;
  int64_t size(int axis) const { return view_.sizes[axis]; }
  int64_t count() const { return view_.count(); }
  double bytes() const { return static_cast<double>(array_.bytes()); }
  DType dtype() const { return view_.dtype; }
  operator const View&() const { return view_; }

 private:
  Array array_;
  View view_;
  std::vector<float> host_;
};

/// How many elements of a result are compared with a reference, which would be too slow for all of them.
constexpr int kSamples = 512;

/// A random index below `count`.
inline int64_t pick(Random& random, int64_t count) {
  return std::uniform_int_distribution<int64_t>(0, count - 1)(random);
}

/// The relative L2 error of some elements of a result.
class Agreement {
 public:
  void add(double actual, double expected);
  /// Throws unless the error is what rounding to `dtype` explains.
  void require(const std::string& what, DType dtype) const;

 private:
  double error_ = 0;
  double norm_ = 0;
};

/// Throws unless <grad_y, y> = <grad_x, x>, which holds if y is linear in x. It involves every element of both results.
void require_adjoint(const std::string& what, const Tensor& grad_y, const Tensor& y, const Tensor& grad_x,
                     const Tensor& x);

}  // namespace fatops::bench
