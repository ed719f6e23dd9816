// The int16 format: its arithmetic and its scales.
#pragma once

#include "gemm/fixed_point_packing.h"
#include "platform/cpu.h"

namespace fastlstm::FASTLSTM_ISA {

// Both operands are signed, within the limits in precision.h.
struct Int16 : FixedPoint<Int16, 2> {
  static constexpr Encoding kLhsEncoding = Encoding::kSigned;
  static constexpr Encoding kSymmetricLhsEncoding = kLhsEncoding;
#ifdef FASTLSTM_HAS_DOT8
  static constexpr bool kHasWinograd = kRegisterCount > 16;
#else
  static constexpr bool kHasWinograd = false;
#endif
  // The margin covers rounding, which increases a block's norm by at most 8.
  static constexpr float kScalePerNorm = 1.f / (kMaxInt16BlockNorm - 340);
  static constexpr float kScalePerAbsmax = 1.f / get_max_quantized_value(16);
  // A residual is at most scale / 2, so the norm of a quantized k-block of residuals is at most
  // about 32768.
  static constexpr float kResidualScaleRatio = 1.f / 4096;

  static float estimate_block_norm(Index) { return 1 / kScalePerNorm; }

  static Int32Vec accumulate(Int32Vec lhs, Int32Vec rhs, Int32Vec accumulators) {
    return dot16(lhs, rhs, accumulators);
  }
  static Int32Vec add_int16_lanes(Int32Vec a, Int32Vec b) {
    return Int32Vec(Vec<std::uint16_t>(a) + Vec<std::uint16_t>(b));
  }

  // ---- Scales

  template <class Row>
  FASTLSTM_INLINE static float choose_scale(const Row& row, float scale_per_absmax) {
    const auto [absmax, norm_scale] = compute_absmax_and_norm(row, kScalePerNorm);
    const float absmax_scale = absmax * scale_per_absmax + kMinScale;
    return absmax_scale > norm_scale ? absmax_scale : norm_scale;  // propagates a NaN norm
  }

  template <class Row>
  FASTLSTM_INLINE static QuantizationParams choose_quantization(const Row& row,
                                                                const Header& header) {
    return {choose_scale(row, header.is_smoothed ? kScalePerAbsmax : 1.f / 32767), 0};
  }

  FASTLSTM_INLINE static float choose_weight_scale(const SmoothedRowView& row) {
    return choose_scale(row, kScalePerAbsmax);
  }

  template <OperandKind, class Source>
  FASTLSTM_INLINE static void choose_column_scales(const Source& source,
                                                   FloatVec (&scales)[kPanelVectors]) {
    FloatVec absmax[kPanelVectors] = {};
    FloatVec sum_of_squares[kPanelVectors] = {};
    for (Index k = 0; k < source.count; ++k) {
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const FloatVec x = source.load_vector(k, v);
        absmax[v] = max(absmax[v], clear_sign_bit(x));
        sum_of_squares[v] = fma(x, x, sum_of_squares[v]);
      }
    }
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      FloatVec norm_scale = sqrt(sum_of_squares[v]) * kScalePerNorm;
      if (const auto is_out_of_range = is_square_out_of_range(absmax[v]);
          sum_lanes(is_out_of_range) != 0) {
        const FloatVec inverse = 4 / absmax[v];
        FloatVec sum{};
        for (Index k = 0; k < source.count; ++k) {
          const FloatVec x = source.load_vector(k, v) * inverse;
          sum = fma(x, x, sum);
        }
        norm_scale = is_out_of_range ? sqrt(sum) * (kScalePerNorm / 4) * absmax[v] : norm_scale;
      }
      scales[v] = max(absmax[v] * kScalePerAbsmax + kMinScale, norm_scale);
    }
  }

  // ---- Winograd bias: the negated sum of the products that depend on only one row or one column

  static bool should_use_winograd(Index m, Index word_count) {
    return m >= 4 && word_count >= 4 * kWinogradUnrollK && get_cpu_info().has_extra_vector_adders;
  }

  static Word compute_row_bias(const Word* words, Index word_count) {
    constexpr int kWordsPerLoad = kLanes<Word> / kWinogradUnrollK * kWinogradUnrollK;
    const Int32Vec lanes = make_lane_indices<Int32Vec>();
    const Int32Vec is_first_of_group = (lanes % kWinogradUnrollK == 0) & (lanes < kWordsPerLoad);
    const auto end = Word(word_count / kWinogradUnrollK * kWinogradUnrollK);
    Int32Vec accumulators{};
    for (Word k = 0; k < end; k += kWordsPerLoad) {
      accumulators = dot16(load(words + k) & is_first_of_group & (lanes < end - k),
                           load(words + k + 1), accumulators);
    }
    return -sum_lanes(accumulators);
  }

  template <OperandKind>
  static void compute_corrections(const PanelView& panel, Index word_count) {
    if (!kHasWinograd) return;
    Int32Vec accumulators[kPanelVectors] = {};
    for (Index k = 0; k + kWinogradUnrollK <= word_count; k += kWinogradUnrollK) {
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        accumulators[v] =
            dot16(load(panel.get_words(k, v)), load(panel.get_words(k + 1, v)), accumulators[v]);
      }
    }
    // Unsmoothed weights use all 16 bits and never read the bias, but must not cause signed
    // overflow here.
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      store(reinterpret_cast<Word*>(panel.corrections) + v * kLanes<Word>,
            Int32Vec(-Uint32Vec(accumulators[v])));
    }
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
