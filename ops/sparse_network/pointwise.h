// Chains of elementwise functions in one pass: all that a network does to features between its products and poolings.
//
// A program runs on an accumulator, in fp32, or in fp64 if any of its arrays is. Its first instruction loads.
#pragma once

#include <cmath>

#include "coordinates/problem.h"

namespace fatops::detail::network {

// x is the accumulator. Those before `square` have an operand y.
enum class Function : uint8_t {
  load,
  add,
  subtract,
  subtract_from,
  multiply,
  divide,
  divide_into,
  power,
  maximum,
  minimum,
  leaky_relu,
  elu,
  square,
  abs,
  sqrt,
  exp,
  log,
  tanh,
  relu,
  sigmoid,
  silu,
  gelu,
  softplus,
};

FATOPS_INLINE bool has_operand(Function function) { return function < Function::square; }

// Calls `each(f)`, where f(x, y) is the function. NaN passes through all of them.
template <typename Real, typename Each>
FATOPS_INLINE void with_function(Function function, const Each& each) {
  switch (function) {
    case Function::load: return each([](Real, Real y) { return y; });
    case Function::add: return each([](Real x, Real y) { return x + y; });
    case Function::subtract: return each([](Real x, Real y) { return x - y; });
    case Function::subtract_from: return each([](Real x, Real y) { return y - x; });
    case Function::multiply: return each([](Real x, Real y) { return x * y; });
    case Function::divide: return each([](Real x, Real y) { return x / y; });
    case Function::divide_into: return each([](Real x, Real y) { return y / x; });
    case Function::power: return each([](Real x, Real y) { return std::pow(x, y); });
    case Function::maximum: return each([](Real x, Real y) { return x < y || std::isnan(y) ? y : x; });
    case Function::minimum: return each([](Real x, Real y) { return x > y || std::isnan(y) ? y : x; });
    case Function::leaky_relu: return each([](Real x, Real y) { return x < 0 ? x * y : x; });
    case Function::elu: return each([](Real x, Real y) { return x < 0 ? y * std::expm1(x) : x; });
    case Function::square: return each([](Real x, Real) { return x * x; });
    case Function::abs: return each([](Real x, Real) { return std::fabs(x); });
    case Function::sqrt: return each([](Real x, Real) { return std::sqrt(x); });
    case Function::exp: return each([](Real x, Real) { return std::exp(x); });
    case Function::log: return each([](Real x, Real) { return std::log(x); });
    case Function::tanh: return each([](Real x, Real) { return std::tanh(x); });
    case Function::relu: return each([](Real x, Real) { return x < 0 ? Real{0} : x; });
    case Function::sigmoid: return each([](Real x, Real) { return 1 / (1 + std::exp(-x)); });
    case Function::silu: return each([](Real x, Real) { return x / (1 + std::exp(-x)); });
    case Function::gelu:
      return each([](Real x, Real) { return x / 2 * std::erfc(x * static_cast<Real>(-0.7071067811865476)); });
    case Function::softplus:
      return each([](Real x, Real) { return (x < 0 ? Real{0} : x) + std::log1p(std::exp(-std::fabs(x))); });
  }
}

// A [rows, channels] array in a program. A stride of 0 broadcasts.
struct Matrix {
  AnyFloats elements;
  int64_t row_stride;
  int64_t channel_stride;
};

struct Instruction {
  Function function;
  Matrix operand;
  // Optional: the operand's row for each row of the result. One outside `operand_rows` reads as 0.
  coordinates::AnyNumbers index;
  int64_t operand_rows;

  // Where the operand's row starts. False if it is absent.
  FATOPS_INLINE bool find_row(int64_t row, int64_t& first) const {
    if (index.data != nullptr) row = index.integer(row);
    const bool is_present = index.data == nullptr || (row >= 0 && row < operand_rows);
    first = is_present ? row * operand.row_stride : 0;
    return is_present;
  }
};

// What becomes of a row's channels. A sum or a maximum leaves one.
enum class Fold : uint8_t { none, sum, max };

struct Program {
  static constexpr int kCapacity = 8;

  int64_t rows;
  int channels;
  int length;
  Instruction instructions[kCapacity];
  Fold fold;
  Matrix result;
  bool is_double;

  template <typename Real>
  FATOPS_INLINE Real empty_fold() const {
    return fold == Fold::max ? static_cast<Real>(-HUGE_VAL) : 0;
  }
  template <typename Real>
  FATOPS_INLINE Real folded(Real a, Real b) const {
    return fold == Fold::sum ? a + b : a < b || std::isnan(b) ? b : a;
  }
};

template <Isa>
void pointwise_cpu(const Program& program, const Call& call);
// `follows_layer` is as in sparse_conv/layer.h.
void pointwise_cuda(const Program& program, bool follows_layer, const Call& call);

}  // namespace fatops::detail::network
