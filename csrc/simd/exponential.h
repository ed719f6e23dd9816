// Sigmoid and tanh, from one range reduction: e^x = 2^n * 2^r with integer n and |r| <= 1/2.
#pragma once

#include "simd/vector.h"

namespace fastlstm::FASTLSTM_ISA {

constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

// The coefficients are those of (2^r - 1) / r, in ascending order of degree.
template <class T>
struct FloatTraits;

template <>
struct FloatTraits<float> {
  static constexpr int kMantissaBits = 23;
  static constexpr int kExponentBias = 127;
  static constexpr float kTanhSaturation = 10;
  // Minimax fits. The error of 2^r is at most 1e-7, and the relative error of 2^r - 1 at most 1e-8.
  static constexpr float kExp2Coefficients[] = {0.693147004f, 0.240222424f, 0.0555073358f,
                                                0.00967151299f, 0.00132647273f};
  static constexpr float kExpm1Coefficients[] = {0.693147182f,   0.240226492f,   0.0555035733f,
                                                 0.00961823761f, 0.00133907353f, 0.000154035122f};
};

constexpr double compute_taylor_coefficient(int power) {
  return power == 0 ? 1 : compute_taylor_coefficient(power - 1) * kLn2 / power;
}

template <>
struct FloatTraits<double> {
  static constexpr int kMantissaBits = 52;
  static constexpr int kExponentBias = 1023;
  static constexpr double kTanhSaturation = 20;
  static constexpr double kExpm1Coefficients[] = {
      compute_taylor_coefficient(1),  compute_taylor_coefficient(2),
      compute_taylor_coefficient(3),  compute_taylor_coefficient(4),
      compute_taylor_coefficient(5),  compute_taylor_coefficient(6),
      compute_taylor_coefficient(7),  compute_taylor_coefficient(8),
      compute_taylor_coefficient(9),  compute_taylor_coefficient(10),
      compute_taylor_coefficient(11), compute_taylor_coefficient(12),
      compute_taylor_coefficient(13)};
  static constexpr auto& kExp2Coefficients = kExpm1Coefficients;
};

template <class V, class T, int N>
FASTLSTM_INLINE V evaluate_polynomial(V r, const T (&coefficients)[N]) {
  V sum = splat<V>(coefficients[N - 1]);
  FASTLSTM_UNROLL
  for (int i = N - 2; i >= 0; --i) sum = fma(sum, r, splat<V>(coefficients[i]));
  return sum;
}

template <class V>
struct RangeReduction {
  V power_of_two;  // 2^n: zero or infinity where n is one past the normal range
  V fraction;      // r
};

// Splits x * factor into n + r.
template <class V>
FASTLSTM_INLINE RangeReduction<V> reduce_range(V x, double factor) {
  using T = Element<V>;
  using Traits = FloatTraits<T>;
  using UnsignedVec = Vec<std::make_unsigned_t<Element<Mask<V>>>>;
  // Adding magic_bias rounds to the nearest integer, and leaves the biased exponent in the low
  // bits.
  const V magic_bias = splat<V>(T(3LL << (Traits::kMantissaBits - 1)) + Traits::kExponentBias);
  const V rounded = fma(x, splat<V>(T(factor)), magic_bias);
  return {V(UnsignedVec(rounded) << Traits::kMantissaBits),
          fma(x, splat<V>(T(factor)), magic_bias - rounded)};
}

// sigmoid(x) = 1 / (1 + e^-x), with the division deferred.
template <class V>
struct SigmoidFraction {
  V exp_negative_x;  // e^-x

  // Computes 1 - sigmoid(-x) for x > 0. Near 1, rounding the divisor would double the error of the
  // derivative, which depends on 1 - y.
  V value() const {
    const V tail = min(splat<V>(1), exp_negative_x) / (exp_negative_x + 1);
    return exp_negative_x < 1 ? 1 - tail : tail;
  }
};

template <class V>
FASTLSTM_INLINE SigmoidFraction<V> compute_sigmoid_fraction(V x) {
  using T = Element<V>;
  using Traits = FloatTraits<T>;
  const V one = splat<V>(1);
  // At these bounds 2^n is infinity and zero, so the sigmoid is exactly 0 and 1.
  x = clamp(x, T(-(Traits::kExponentBias + 1) * kLn2), T(Traits::kExponentBias * kLn2));
  const auto [power_of_two, r] = reduce_range(x, -kLog2E);
  return {power_of_two * fma(r, evaluate_polynomial(r, Traits::kExp2Coefficients), one)};
}

template <class V>
FASTLSTM_INLINE V sigmoid(V x) {
  return compute_sigmoid_fraction(x).value();
}

// Returns e^(scale * x) - 1, with a small relative error near 0. scale * x must not overflow the
// exponent.
template <class V>
FASTLSTM_INLINE V expm1(V x, double scale = 1) {
  const auto [power_of_two, r] = reduce_range(x, scale * kLog2E);
  const V polynomial = evaluate_polynomial(r, FloatTraits<Element<V>>::kExpm1Coefficients);
  return fma(power_of_two * r, polynomial, power_of_two - 1);
}

// tanh(x), with the division deferred.
template <class V>
struct TanhFraction {
  V numerator;
  V denominator;

  V value() const { return numerator / denominator; }
};

// sigmoid * tanh, with a single division.
template <class V>
FASTLSTM_INLINE V operator*(const SigmoidFraction<V>& gate, const TanhFraction<V>& x) {
  return x.numerator / fma(x.denominator, gate.exp_negative_x, x.denominator);
}

template <class V>
FASTLSTM_INLINE TanhFraction<V> compute_tanh_fraction(V x) {
  constexpr auto bound = FloatTraits<Element<V>>::kTanhSaturation;
  const V expm1_2x = expm1(clamp(x, -bound, bound), 2);
  return {expm1_2x, expm1_2x + 2};
}

template <class V>
FASTLSTM_INLINE V tanh(V x) {
  return compute_tanh_fraction(x).value();
}

// The derivatives, as functions of the output y.
template <class V>
FASTLSTM_INLINE V sigmoid_derivative(V y) {
  return fma(-y, y, y);
}

template <class V>
FASTLSTM_INLINE V tanh_derivative(V y) {
  return fma(-y, y, splat<V>(1));
}

}  // namespace fastlstm::FASTLSTM_ISA
