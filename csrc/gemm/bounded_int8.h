// The int8 format on x86 ISAs without VNNI: its arithmetic and its scales.
//
// narrow_dot8 has 16-bit accumulators, and widening after each call would take a third of the time.
// Instead, the scales keep the integers within kMaxInt8PairSum and kMaxInt8GroupNorm, so that a
// group of 8 words is summed exactly before it is widened. lhs is stored plus 128. That excess may
// wrap around, and is cancelled by initial accumulators of -128 times the sum of the weights.
#pragma once

#include "gemm/fixed_point_packing.h"

namespace fastlstm::FASTLSTM_ISA {

struct BoundedInt8 : FixedPoint<BoundedInt8, 4, kInt8GroupWords> {
  static constexpr Encoding kLhsEncoding = Encoding::kExcess128;
  static constexpr Encoding kSymmetricLhsEncoding = kLhsEncoding;
  static constexpr bool kHasWinograd = false;
  // Rounding adds up to 2 to the norm of 16 values, and up to 1 to the sum of a pair.
  static constexpr float kMaxNorm = kMaxInt8GroupNorm - 2;
  static constexpr float kMaxPairSum = kMaxInt8PairSum - 1;
  // A residual is at most scale / 2, so 16 residuals have a norm of at most 2 * scale.
  static constexpr float kResidualScaleRatio = 2.01f / kMaxNorm;

  // The RMS of the integers is about 35 for normal values, and at most 45.
  static float estimate_block_norm(Index count) { return 40 * __builtin_sqrtf(float(count)); }

  static Int32Vec accumulate(Int32Vec lhs, Int32Vec rhs, Int32Vec accumulators) {
    return narrow_dot8(lhs, rhs, accumulators);
  }
  static Int32Vec widen(Int32Vec accumulators, Int32Vec totals) {
    return dot16(accumulators, splat<Int32Vec>(0x00010001), totals);
  }

  // The statistics of each lane, over the words that were added.
  template <OperandKind Kind>
  struct Statistics {
    FloatVec absmax = {};
    FloatVec max_pair_sum = {};
    FloatVec max_squared_norm = {};

    // Adds the squares of parts 0 and 1 to squares[0], and those of parts 2 and 3 to squares[1].
    FASTLSTM_INLINE void add_word(const FloatVec (&parts)[4], FloatVec (&squares)[2]) {
      FASTLSTM_UNROLL
      for (int half = 0; half < 2; ++half) {
        const FloatVec a = parts[2 * half];
        const FloatVec b = parts[2 * half + 1];
        absmax = update_absmax(update_absmax(absmax, a), b);
        if (Kind == OperandKind::kRhs) max_pair_sum = max(max_pair_sum, clear_sign_bit(a + b));
        squares[half] = fma(b, b, fma(a, a, squares[half]));
      }
    }

    // Returns the largest integer to which the absmax can be quantized. Since it is an integer,
    // values of equal magnitude, such as one-hot or binary features, have no rounding error.
    FASTLSTM_INLINE FloatVec compute_max_integer() const {
      FloatVec min_scale = sqrt(max_squared_norm) * (1 / kMaxNorm);
      if (Kind == OperandKind::kRhs) min_scale = max(min_scale, max_pair_sum * (1 / kMaxPairSum));
      // `min` returns its second operand for the NaN of 0 / 0.
      const FloatVec limit = min(absmax / min_scale, splat<FloatVec>(get_max_quantized_value(8)));
      return __builtin_convertvector(__builtin_convertvector(limit, Int32Vec), FloatVec);
    }
  };

  // NaN if `absmax` is not finite.
  template <class Value>
  FASTLSTM_INLINE static Value compute_scale(Value absmax, Value max_integer) {
    return absmax / max_integer + (kMinScale + (absmax - absmax));
  }

  // Returns the statistics of the whole row, times `factor`, in every lane.
  template <OperandKind Kind, bool HasFactor, class Row>
  FASTLSTM_INLINE static Statistics<Kind> compute_row_statistics(const Row& row, float factor) {
    constexpr auto kLaneIndices = std::make_integer_sequence<int, kLanes<float>>{};
    Statistics<Kind> statistics;
    for_each_word_vector<4>(row, [&](Index, FloatVec(&parts)[4]) __attribute__((always_inline)) {
      if (HasFactor)
        for (FloatVec& part : parts) part *= factor;
      FloatVec squares[2] = {};
      statistics.add_word(parts, squares);
      // Sums each 8 lanes: those of squares[0] in the even lanes, and of squares[1] in the odd
      // ones.
      FloatVec sums = shuffle<InterleavePattern<0, 1, 4>>(squares[0], squares[1], kLaneIndices) +
                      shuffle<InterleavePattern<1, 1, 4>>(squares[0], squares[1], kLaneIndices);
      sums += swap_lanes<2>(sums);
      sums += swap_lanes<4>(sums);
      statistics.max_squared_norm = max(statistics.max_squared_norm, sums);
    });
    return {splat<FloatVec>(reduce_absmax(statistics.absmax)),
            Kind == OperandKind::kRhs ? splat<FloatVec>(max_lanes(statistics.max_pair_sum))
                                      : FloatVec{},
            splat<FloatVec>(max_lanes(statistics.max_squared_norm))};
  }

  template <OperandKind Kind, class Row>
  FASTLSTM_INLINE static float choose_scale(const Row& row) {
    auto statistics = compute_row_statistics<Kind, false>(row, 1);
    const float absmax = statistics.absmax[0];
    if (is_square_out_of_range(absmax)) [[unlikely]]
      statistics = compute_row_statistics<Kind, true>(row, 4 / absmax);
    return compute_scale(absmax, statistics.compute_max_integer()[0]);
  }

  template <class Row>
  FASTLSTM_INLINE static QuantizationParams choose_quantization(const Row& row, const Header&) {
    return {choose_scale<OperandKind::kLhs>(row), 0};
  }

  FASTLSTM_INLINE static float choose_weight_scale(const SmoothedRowView& row) {
    return choose_scale<OperandKind::kRhs>(row);
  }

  // Each column is first multiplied by its element of `factors`.
  template <OperandKind Kind, bool HasFactors, class Source>
  FASTLSTM_INLINE static void compute_column_statistics(
      const Source& source, const FloatVec* factors,
      Statistics<Kind> (&statistics)[kPanelVectors]) {
    for (auto& vector_statistics : statistics) vector_statistics = {};
    const Index word_count = ceil_div(source.count, 4);
    for (Index first_word = 0; first_word < word_count; first_word += kGroupWords) {
      FloatVec squares[kPanelVectors][2] = {};
      const Index end_word = min_index(first_word + kGroupWords, word_count);
      FASTLSTM_NO_UNROLL
      for (Index word = first_word; word < end_word; ++word) {
        source.template for_each_vector<4>(
            word, [&](int v, FloatVec(&parts)[4]) __attribute__((always_inline)) {
              if (HasFactors)
                for (FloatVec& part : parts) part *= factors[v];
              statistics[v].add_word(parts, squares[v]);
            });
      }
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        statistics[v].max_squared_norm =
            max(statistics[v].max_squared_norm, max(squares[v][0], squares[v][1]));
      }
    }
  }

  template <OperandKind Kind, class Source>
  FASTLSTM_INLINE static void choose_column_scales(const Source& source,
                                                   FloatVec (&scales)[kPanelVectors]) {
    Statistics<Kind> statistics[kPanelVectors];
    compute_column_statistics<Kind, false>(source, nullptr, statistics);
    FloatVec absmax[kPanelVectors];
    FloatVec factors[kPanelVectors];
    Int32Vec is_any_out_of_range{};
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      absmax[v] = statistics[v].absmax;
      const Int32Vec is_out_of_range = is_square_out_of_range(absmax[v]);
      factors[v] = is_out_of_range ? 4 / absmax[v] : splat<FloatVec>(1);
      is_any_out_of_range |= is_out_of_range;
    }
    if (sum_lanes(is_any_out_of_range) != 0) [[unlikely]]
      compute_column_statistics<Kind, true>(source, factors, statistics);
    FASTLSTM_UNROLL
    for (int v = 0; v < kPanelVectors; ++v)
      scales[v] = compute_scale(absmax[v], statistics[v].compute_max_integer());
  }

  // Stores the initial accumulators of each group of rhs.
  template <OperandKind Kind>
  static void compute_corrections(const PanelView& panel, Index word_count) {
    if (Kind == OperandKind::kLhs) return;
    const Index row_count = count_packed_rows<kGroupWords>(word_count);
    for (Index first_row = 0; first_row < row_count; first_row += kGroupWords + 1) {
      Int32Vec sums[kPanelVectors] = {};
      const Index end_row = min_index(first_row + kGroupWords + 1, row_count);
      for (Index row = first_row + 1; row < end_row; ++row) {
        FASTLSTM_UNROLL
        for (int v = 0; v < kPanelVectors; ++v)
          sums[v] = narrow_dot8(splat<Int32Vec>(Word(0x80808080)), load(panel.get_words(row, v)),
                                sums[v]);
      }
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v)
        store(panel.get_words(first_row, v), Int32Vec(-Vec<std::uint16_t>(sums[v])));
    }
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
