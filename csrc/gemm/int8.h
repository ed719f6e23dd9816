// The int8 format on ISAs that have dot8: its arithmetic and its scales.
#pragma once

#include "gemm/fixed_point_packing.h"

namespace fastlstm::FASTLSTM_ISA {

// dot8 does not saturate, and the accumulator of a k-block stays below 2^24.
struct Int8 : FixedPoint<Int8, 4> {
  static constexpr Encoding kLhsEncoding = Encoding::kOffset;
  static constexpr Encoding kSymmetricLhsEncoding =
      kDot8IsSigned ? Encoding::kSigned : Encoding::kExcess128;
  static constexpr float kSymmetricOffsetPerScale = kDot8IsSigned ? 0 : -128;
  static constexpr bool kHasWinograd = false;
  static constexpr float kScalePerAbsmax = 1.f / get_max_quantized_value(8);
  static constexpr float kResidualScaleRatio = kScalePerAbsmax / 2;

  // The RMS of the integers is about 45 for normal values, and over 100 for values with an offset.
  static float estimate_block_norm(Index count) { return 75 * __builtin_sqrtf(float(count)); }

  static Int32Vec accumulate(Int32Vec lhs, Int32Vec rhs, Int32Vec accumulators) {
    return dot8(lhs, rhs, accumulators);
  }

  // NaN if `absmax` is not finite.
  template <class Absmax>
  FASTLSTM_INLINE static Absmax compute_scale(Absmax absmax) {
    return absmax * kScalePerAbsmax + (kMinScale + (absmax - absmax));
  }

  template <class Row>
  FASTLSTM_INLINE static float choose_weight_scale(const Row& row) {
    FloatVec absmax{};
    for_each_vector(row, [&](FloatVec v) { absmax = update_absmax(absmax, v); });
    return compute_scale(reduce_absmax(absmax));
  }

  // Inference uses all 256 integers for the range of the row. Training is symmetric, so that zeros
  // stay exact: a sparse gradient would otherwise get the same error in most of its elements.
  template <class Row>
  FASTLSTM_INLINE static QuantizationParams choose_quantization(const Row& row,
                                                                const Header& header) {
    if (!header.is_prequantized) {
      const float scale = choose_weight_scale(row);
      return {scale, kSymmetricOffsetPerScale * scale};
    }
    constexpr float kScalePerRange = 1.f / 255;
    FloatVec max_values{};
    FloatVec min_values{};
    FloatVec nan_or_zero{};  // NaN if a value is not finite
    for_each_vector(row, [&](FloatVec v) {
      max_values = max(max_values, v);
      min_values = min(min_values, v);
      nan_or_zero += v - v;
    });
    const float max_value = max_lanes(max_values);
    const float min_value = -max_lanes(-min_values);
    const float scale = max_value * kScalePerRange - min_value * kScalePerRange +
                        (kMinScale + sum_lanes(nan_or_zero));
    return {scale, kDot8IsSigned ? min_value + 128 * scale : min_value};
  }

  template <OperandKind, class Source>
  FASTLSTM_INLINE static void choose_column_scales(const Source& source,
                                                   FloatVec (&scales)[kPanelVectors]) {
    FloatVec absmax[kPanelVectors] = {};
    for (Index k = 0; k < source.count; ++k) {
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        absmax[v] = update_absmax(absmax[v], source.load_vector(k, v));
    }
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) scales[v] = compute_scale(absmax[v]);
  }

  // Stores the offset of each lhs row, or the sum of each dequantized rhs column.
  template <OperandKind Kind>
  static void compute_corrections(const PanelView& panel, Index word_count) {
    Int32Vec sums[kPanelVectors] = {};
    for (Index k = 0; Kind == OperandKind::kRhs && k < word_count; ++k) {
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        sums[v] = dot8(splat<Int32Vec>(0x01010101), load(panel.get_words(k, v)), sums[v]);
    }
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const FloatVec factor = Kind == OperandKind::kRhs ? __builtin_convertvector(sums[v], FloatVec)
                                                        : splat<FloatVec>(kSymmetricOffsetPerScale);
      store(panel.corrections + v * kLanes<float>, load(panel.scales + v * kLanes<float>) * factor);
    }
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
