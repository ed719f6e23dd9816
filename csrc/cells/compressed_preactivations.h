// Compresses an LSTM's four pre-activations into two 32-bit words, which halves the tape.
//
// The error grows with the stored magnitude, so a hidden unit stores its pre-activations without
// the biases, which may saturate a gate, unless the biases cancel a large input. The error is then
// at most about that of a TF32 GEMM.
#pragma once

#include "simd/vector.h"

namespace fastlstm::FASTLSTM_ISA {

struct LstmPreactivations {
  FloatVec i, f, g, o;
};

class CompressedPreactivations {
  using Uint32Vec = Vec<std::uint32_t>;

 public:
  // Bit patterns, typed as float so that a VectorView can store them.
  FloatVec first, second;

  // tanh preserves the relative error of a small argument, so g is stored as an 18-bit float.
  static CompressedPreactivations compress(const LstmPreactivations& preactivations,
                                           const LstmPreactivations& bias) {
    const LstmPreactivations unbiased{preactivations.i - bias.i, preactivations.f - bias.f,
                                      preactivations.g - bias.g, preactivations.o - bias.o};
    const auto omits_bias =
        compute_absmax(unbiased) <
        min(splat<FloatVec>(kMaxMagnitude), compute_absmax(preactivations) + kMaxCancellation);
    const auto select_value = [&](FloatVec without_bias, FloatVec value) {
      return clamp(omits_bias ? without_bias : value, -kMaxMagnitude, kMaxMagnitude);
    };
    const FloatVec i = select_value(unbiased.i, preactivations.i);
    const FloatVec f = select_value(unbiased.f, preactivations.f);
    const FloatVec g = select_value(unbiased.g, preactivations.g);
    const FloatVec o = select_value(unbiased.o, preactivations.o);
    const FloatVec nan_probe = (i + f) + (o + g);
    const Uint32Vec encoded_g = (Uint32Vec(g * kCandidateScale) + (1 << 12)) & kCandidateMask;
    const Uint32Vec flag = Uint32Vec(omits_bias) & kOmitsBiasFlag;
    return {FloatVec(nan_probe == nan_probe ? encoded_g | flag | encode(o) >> 2 : ~Uint32Vec{}),
            FloatVec(encode(i) | encode(f) << 15 | encode(o) << 30)};
  }

  // If any pre-activation was NaN, all four results are NaN.
  LstmPreactivations decompress(const LstmPreactivations& bias) const {
    const auto is_nan = Uint32Vec(first) == ~Uint32Vec{};
    const auto omits_bias = (Uint32Vec(first) & kOmitsBiasFlag) != 0;
    const auto restore_bias = [&](FloatVec stored, FloatVec gate_bias) {
      return is_nan ? first : stored + (omits_bias ? gate_bias : FloatVec{});
    };
    return {.i = restore_bias(decode(Uint32Vec(second)), bias.i),
            .f = restore_bias(decode(Uint32Vec(second) >> 15), bias.f),
            .g = restore_bias(FloatVec(Uint32Vec(first) & kCandidateMask) * (1 / kCandidateScale),
                              bias.g),
            .o = restore_bias(decode(Uint32Vec(first) << 2 | Uint32Vec(second) >> 30), bias.o)};
  }

 private:
  static constexpr float kMaxMagnitude = 250;  // sigmoid and tanh are saturated well below this
  // The bias is still omitted if that increases the absmax by less than this, which adds little
  // error.
  static constexpr float kMaxCancellation = 2;
  // The scaled candidate is below 2, which leaves the top bit of its exponent for the flag.
  static constexpr float kCandidateScale = 1.f / 128;
  static constexpr std::uint32_t kOmitsBiasFlag = 1u << 30;
  static constexpr std::uint32_t kCandidateMask = ~0u << 13 & ~kOmitsBiasFlag;

  static FloatVec compute_absmax(const LstmPreactivations& preactivations) {
    const auto clear_sign = [](FloatVec value) { return FloatVec(Uint32Vec(value) & ~kSignMask); };
    return max(max(clear_sign(preactivations.i), clear_sign(preactivations.f)),
               max(clear_sign(preactivations.g), clear_sign(preactivations.o)));
  }

  // A sigmoid needs only a small absolute error. Its argument is encoded in the low 15 bits: the
  // sign, and 1 + |value| as a float with 3 exponent bits and 11 mantissa bits.
  static constexpr std::uint32_t kSignMask = 1u << 31;
  static constexpr std::uint32_t kOneBits = 127 << 23;

  static Uint32Vec encode(FloatVec value) {
    const auto magnitude = Uint32Vec(FloatVec(Uint32Vec(value) & ~kSignMask) + 1);
    return (magnitude - (kOneBits - (1 << 11))) >> 12 | (Uint32Vec(value) & kSignMask) >> 17;
  }
  static FloatVec decode(Uint32Vec code) {
    const FloatVec magnitude = FloatVec(((code & ((1 << 14) - 1)) << 12) + kOneBits) - 1;
    return FloatVec(Uint32Vec(magnitude) | (code << 17 & kSignMask));
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
