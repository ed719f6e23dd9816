// The activations of ONNX's recurrent operators, each with its derivative.
#pragma once

#include "fastlstm/engine.h"
#include "simd/exponential.h"

namespace fastlstm::FASTLSTM_ISA {

template <class V>
struct ActivationResult {
  V value;
  V derivative;
};

template <class V>
FASTLSTM_INLINE V absolute_value(V x) {
  return x < 0 ? -x : x;
}

// Clamps x to [-bound, bound]. A `bound` of 0 disables clipping.
template <class V>
FASTLSTM_INLINE ActivationResult<V> clip(V x, Element<V> bound) {
  if (bound == 0) return {x, splat<V>(1)};
  return {clamp(x, -bound, bound), absolute_value(x) > bound ? V{} : splat<V>(1)};
}

// log(1 + e^x) = max(x, 0) + 2 atanh(s), where s = 1 / (1 + 2 e^|x|) is at most 1/3.
template <class V>
V softplus(V x) {
  using T = Element<V>;
  constexpr int kSeriesLength = sizeof(T) == 4 ? 8 : 17;
  const V q = sigmoid(-absolute_value(x));
  const V s = q / (2 - q);
  V series{};
  for (int n = kSeriesLength - 1; n >= 0; --n)
    series = fma(series, s * s, splat<V>(T(2) / T(2 * n + 1)));
  return fma(s, series, max(V{}, x));
}

// Returns true if compute_derivative_from_output supports `kind`.
constexpr bool has_derivative_from_output(Activation::Kind kind) {
  return kind == Activation::kSigmoid || kind == Activation::kTanh || kind == Activation::kRelu;
}

template <class V>
FASTLSTM_INLINE V compute_derivative_from_output(Activation::Kind kind, V value) {
  if (kind == Activation::kSigmoid) return sigmoid_derivative(value);
  if (kind == Activation::kTanh) return tanh_derivative(value);
  return value <= 0 ? V{} : splat<V>(1);
}

// Every branch propagates NaN.
template <class V>
FASTLSTM_INLINE ActivationResult<V> activate(Activation::Kind kind, V x, V alpha, V beta) {
  using T = Element<V>;
  const V zero{};
  const V one = splat<V>(1);
  switch (kind) {
    case Activation::kSigmoid: {
      const V y = sigmoid(x);
      return {y, sigmoid_derivative(y)};
    }
    case Activation::kTanh: {
      const V y = tanh(x);
      return {y, tanh_derivative(y)};
    }
    case Activation::kRelu:
      return {max(zero, x), x <= 0 ? zero : one};
    case Activation::kAffine:
      return {fma(alpha, x, beta), alpha};
    case Activation::kLeakyRelu:
      return {x < 0 ? alpha * x : x, x < 0 ? alpha : one};
    case Activation::kThresholdedRelu:
      return {x <= alpha ? zero : x, x <= alpha ? zero : one};
    case Activation::kScaledTanh: {
      const V y = tanh(beta * x);
      return {alpha * y, alpha * beta * tanh_derivative(y)};
    }
    case Activation::kHardSigmoid: {
      const V affine = fma(alpha, x, beta);
      return {clamp(affine, 0, 1), ((affine <= 0) | (affine >= 1)) ? zero : alpha};
    }
    case Activation::kElu: {
      const V y = alpha * expm1(clamp(x, -2 * FloatTraits<T>::kTanhSaturation, 0));
      return {x < 0 ? y : x, x < 0 ? y + alpha : one};
    }
    case Activation::kSoftsign: {
      const V denominator = one + absolute_value(x);
      return {x / denominator, one / (denominator * denominator)};
    }
    case Activation::kSoftplus:
      return {softplus(x), sigmoid(x)};
    default:
      return {x, one};
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
