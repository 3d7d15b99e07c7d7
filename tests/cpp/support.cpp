#include "support.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace fatops::tests {
namespace {

// fp16 and bf16 by their definitions, so that the tests share no conversion with the library.
struct ShortFormat {
  int fraction_bits;
  int bias;

  explicit ShortFormat(DType dtype)
      : fraction_bits(dtype == DType::f16 ? 10 : 7), bias(dtype == DType::f16 ? 15 : 127) {}

  uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7FFF;
    if (value == 0) return 0;
    if (std::isinf(value)) return (value < 0 ? 0x8000 : 0) | (2 * bias + 1) << fraction_bits;
    const int exponent = std::ilogb(value);
    const auto fraction =
        static_cast<int>(std::ldexp(std::abs(value), fraction_bits - exponent)) - (1 << fraction_bits);
    return (value < 0 ? 0x8000 : 0) | (exponent + bias) << fraction_bits | fraction;
  }

  double decode(uint16_t bits) const {
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const int fraction = bits & ((1 << fraction_bits) - 1);
    if (exponent == 2 * bias + 1) return fraction != 0 ? NAN : (bits & 0x8000) != 0 ? -INFINITY : INFINITY;
    const int significand = exponent == 0 ? 2 * fraction : fraction + (1 << fraction_bits);
    return std::ldexp((bits & 0x8000) != 0 ? -significand : significand, exponent - bias - fraction_bits);
  }
};

template <typename T>
Array upload(const Tensor& tensor, DType dtype, Device device) {
  const std::vector<T> elements(tensor.values.begin(), tensor.values.end());
  return Array::from_host(elements.data(), dtype, device, tensor.sizes);
}

template <typename T>
std::vector<double> download(const Array& array) {
  const std::vector<T> elements = array.to_host<T>();
  return {elements.begin(), elements.end()};
}

std::vector<double> values_of(const Array& array) {
  switch (array.view().dtype) {
    case DType::f32: return download<float>(array);
    case DType::f64: return download<double>(array);
    case DType::i32: return download<int32_t>(array);
    case DType::i64: return download<int64_t>(array);
    case DType::u8: return download<uint8_t>(array);
    default: break;
  }
  std::vector<double> values;
  for (const uint16_t bits : array.to_host<uint16_t>()) values.push_back(ShortFormat(array.view().dtype).decode(bits));
  return values;
}

double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::f16: return 2e-3;
    case DType::bf16: return 1.6e-2;
    case DType::f32: return 2e-5;
    case DType::f64: return 1e-12;
    default: return 0;
  }
}

}  // namespace

int64_t element_count(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Tensor::Tensor(Sizes shape) : sizes(std::move(shape)), values(element_count(sizes)) {}

Tensor::Tensor(Sizes shape, std::vector<double> elements) : sizes(std::move(shape)), values(std::move(elements)) {}

Tensor random_tensor(const Sizes& sizes, unsigned seed, double low, double high) {
  std::mt19937 random(seed);
  Tensor tensor(sizes);
  const auto steps = static_cast<unsigned>((high - low) * 64);
  for (double& value : tensor.values) value = low + static_cast<double>(2 * (random() % steps) + 1) / 128;
  return tensor;
}

void put_non_finite(Tensor& tensor, unsigned seed) {
  std::mt19937 random(seed);
  for (const double value : {INFINITY, -INFINITY, NAN}) tensor.values[random() % tensor.values.size()] = value;
}

bool is_same_non_finite(double actual, double expected) {
  return std::isnan(expected) ? std::isnan(actual) : actual == expected;
}

Array to_array(const Tensor& tensor, DType dtype, Device device) {
  switch (dtype) {
    case DType::f32: return upload<float>(tensor, dtype, device);
    case DType::f64: return upload<double>(tensor, dtype, device);
    case DType::i32: return upload<int32_t>(tensor, dtype, device);
    case DType::i64: return upload<int64_t>(tensor, dtype, device);
    case DType::u8: return upload<uint8_t>(tensor, dtype, device);
    default: break;
  }
  Tensor bits = tensor;
  for (double& value : bits.values) value = ShortFormat(dtype).encode(value);
  return upload<uint16_t>(bits, dtype, device);
}

Tensor to_tensor(const Operand& operand) {
  const View& view = operand.view();
  return {Sizes(view.sizes, view.sizes + view.rank), values_of(operand.dense())};
}

Tensor reversed_axes(const Tensor& tensor) {
  Tensor reversed(Sizes(tensor.sizes.rbegin(), tensor.sizes.rend()));
  for (int64_t from = 0; from < tensor.count(); ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t size : reversed.sizes) {
      to = to * size + rest % size;
      rest /= size;
    }
    reversed[to] = tensor[from];
  }
  return reversed;
}

View reversed_axes(const View& view) {
  View reversed = view;
  std::reverse(reversed.sizes, reversed.sizes + view.rank);
  std::reverse(reversed.strides, reversed.strides + view.rank);
  return reversed;
}

Tensor numeric_gradient(Tensor& point, const std::function<double()>& loss) {
  constexpr double kStep = 0x1p-20;
  Tensor gradient(point.sizes);
  for (int64_t index = 0; index < point.count(); ++index) {
    const double centre = point[index];
    point[index] = centre + kStep;
    const double above = loss();
    point[index] = centre - kStep;
    gradient[index] = (above - loss()) / (2 * kStep);
    point[index] = centre;
  }
  return gradient;
}

testing::AssertionResult is_close(const Operand& actual, const Tensor& expected, double least_tolerance) {
  const Tensor got = to_tensor(actual);
  if (got.sizes != expected.sizes) {
    return testing::AssertionFailure() << "the shape is " << testing::PrintToString(got.sizes) << ", expected "
                                       << testing::PrintToString(expected.sizes);
  }
  // A sum that cancels keeps the error of its terms, for which the typical element stands in.
  double typical = 0;
  for (const double value : expected.values)
    typical += std::isfinite(value) ? std::abs(value) / static_cast<double>(expected.count()) : 0;
  const double tolerance = std::max(tolerance_of(actual.view().dtype), least_tolerance);
  for (int64_t index = 0; index < got.count(); ++index) {
    const bool is_near = std::abs(got[index] - expected[index]) <= tolerance * (std::abs(expected[index]) + typical);
    if (std::isfinite(expected[index]) ? is_near : is_same_non_finite(got[index], expected[index])) continue;
    return testing::AssertionFailure() << "element " << index << " of " << testing::PrintToString(got.sizes) << " is "
                                       << got[index] << ", expected " << expected[index];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult mentions(const std::string& text, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos)
      return testing::AssertionFailure() << "'" << text << "' lacks '" << part << "'";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult fails_with(const Status& status, Code code, const std::vector<std::string>& parts) {
  if (status.code == code) return mentions(status.message, parts);
  return testing::AssertionFailure() << "the code is " << static_cast<int>(status.code) << ", expected "
                                     << static_cast<int>(code) << "; the message is '" << status.message << "'";
}

}  // namespace fatops::tests
