// What the tests share: host tensors in fp64, and comparison with them.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "fatops/fatops.h"
#include "operand.h"

namespace fatops::tests {

using Sizes = std::vector<int64_t>;

int64_t element_count(const Sizes& sizes);

// A row-major host array for the references.
struct Tensor {
  Sizes sizes;
  std::vector<double> values;

  Tensor() = default;
  explicit Tensor(Sizes shape);  // Zeros.
  Tensor(Sizes shape, std::vector<double> elements);

  int64_t count() const { return static_cast<int64_t>(values.size()); }
  double& operator[](int64_t index) { return values[index]; }
  double operator[](int64_t index) const { return values[index]; }
};

// Odd multiples of 1/128 between `low` and `high`. Within (-2, 2) every dtype holds them exactly, so that a reference
// sees the same inputs as a kernel.
Tensor random_tensor(const Sizes& sizes, unsigned seed, double low = -2, double high = 2);

// Overwrites three elements at random, with each infinity and with NaN.
void put_non_finite(Tensor& tensor, unsigned seed);

// For an `expected` that is NaN or an infinity.
bool is_same_non_finite(double actual, double expected);

// The values must be exact in `dtype`.
Array to_array(const Tensor& tensor, DType dtype, Device device);
Tensor to_tensor(const Operand& operand);

// The tensor with its axes in reverse order, and the view that undoes that through its strides.
Tensor reversed_axes(const Tensor& tensor);
View reversed_axes(const View& view);

// The gradient of `loss` at `point`, by central differences. `loss` must read `point`.
Tensor numeric_gradient(Tensor& point, const std::function<double()>& loss);

// Element by element, to a few roundings of `actual`'s dtype, or to `least_tolerance` if that is looser. NaN and
// each infinity must be just where they are expected.
testing::AssertionResult is_close(const Operand& actual, const Tensor& expected, double least_tolerance = 0);

testing::AssertionResult mentions(const std::string& text, const std::vector<std::string>& parts);
testing::AssertionResult fails_with(const Status& status, Code code, const std::vector<std::string>& parts);

inline testing::AssertionResult is_rejected(const Status& status, const std::string& message) {
  return fails_with(status, Code::invalid_argument, {message});
}

}  // namespace fatops::tests
