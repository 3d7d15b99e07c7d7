#include "tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace fatops::bench {
namespace {

// A float times this has, from bit 13 up, the exponent and the mantissa of the equal fp16 number.
constexpr float kHalfScale = 0x1p-112F;

uint16_t encode(float value, DType dtype) {
  if (dtype == DType::f16) value *= kHalfScale;
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return static_cast<uint16_t>(dtype == DType::bf16 ? bits >> 16 : (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff));
}

float decode(uint32_t code, DType dtype) {
  if (dtype == DType::f16 && (code & 0x7c00) == 0x7c00) return NAN;
  const uint32_t bits = dtype == DType::bf16 ? code << 16 : (code & 0x8000) << 16 | (code & 0x7fff) << 13;
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return dtype == DType::f16 ? value / kHalfScale : value;
}

void require_small(const std::string& what, double error, DType dtype) {
  const double tolerance = dtype == DType::f32 ? 1e-4 : dtype == DType::f16 ? 3e-3 : 2e-2;
  if (!(error <= tolerance)) throw std::runtime_error(what + " has a relative error of " + std::to_string(error));
}

}  // namespace

Tensor::Tensor(DType dtype, Device device, const std::vector<int64_t>& sizes, bool channels_last)
    : array_(dtype, device, sizes), view_(array_.view()) {
  if (channels_last) {
    view_.strides[1] = 1;
    view_.strides[2] = sizes[3] * sizes[1];
    view_.strides[3] = sizes[1];
  }
  const std::vector<uint8_t> poison(array_.bytes(), 0xff);
  check(copy_bytes(view_.data, device, poison.data(), Device::cpu(), poison.size()));
}

Tensor Tensor::like(const View& model) {
  Tensor tensor(model.dtype, model.device, {model.sizes, model.sizes + model.rank});
  std::copy_n(model.strides, model.rank, tensor.view_.strides);
  return tensor;
}

Tensor& Tensor::fill(std::vector<float> values) {
  host_ = std::move(values);
  std::vector<uint16_t> codes(dtype() == DType::f32 ? 0 : host_.size());
  for (size_t index = 0; index < codes.size(); ++index) codes[index] = encode(host_[index], dtype());
  const void* source = codes.empty() ? static_cast<const void*>(host_.data()) : codes.data();
  check(copy_bytes(view_.data, view_.device, source, Device::cpu(), array_.bytes()));
  return *this;
}

Tensor& Tensor::randomize(Random& random) {
  const int bits = dtype() == DType::f32 ? 24 : dtype() == DType::f16 ? 11 : 8;
  const float step = std::ldexp(2.0F, -bits);
  std::vector<float> values(static_cast<size_t>(count()));
  for (float& value : values) {
    const auto word = static_cast<uint32_t>(random());
    value = static_cast<float>(word >> (32 - bits)) * (word % 2 == 0 ? step : -step);
  }
  return fill(std::move(values));
}

Tensor Tensor::downloaded() const {
  Tensor copy = *this;
  if (!view_.present()) return copy;
  if (dtype() == DType::f32) {
    copy.host_ = array_.to_host<float>();
    return copy;
  }
  const std::vector<uint16_t> codes = array_.to_host<uint16_t>();
  copy.host_.resize(codes.size());
  std::transform(codes.begin(), codes.end(), copy.host_.begin(), [&](uint16_t code) { return decode(code, dtype()); });
  return copy;
}

double Tensor::at(int64_t n, int64_t c, int64_t y, int64_t x) const {
  return host_[n * view_.strides[0] + c * view_.strides[1] + y * view_.strides[2] + x * view_.strides[3]];
}

void Agreement::add(double actual, double expected) {
  error_ += (actual - expected) * (actual - expected);
  norm_ += expected * expected;
}

void Agreement::require(const std::string& what, DType dtype) const {
  require_small(what, std::sqrt(error_ / norm_), dtype);
}

void require_adjoint(const std::string& what, const Tensor& grad_y, const Tensor& y, const Tensor& grad_x,
                     const Tensor& x) {
  double difference = 0;
  double squares = 0;  // The terms have random signs, so a sum's usual size is the root of this.
  const auto accumulate = [&](const Tensor& left, const Tensor& right, double sign) {
    for (size_t index = 0; index < left.host().size(); ++index) {
      const double term = double{left.host()[index]} * right.host()[index];
      difference += sign * term;
      squares += term * term;
    }
  };
  accumulate(grad_y, y, 1);
  accumulate(grad_x, x, -1);
  require_small(what, std::abs(difference) / std::sqrt(squares), y.dtype());
}

}  // namespace fatops::bench
