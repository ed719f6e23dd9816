// The GEMM of quantized weights with an lhs row that contains an infinity, which has no finite
// scale.
//
// Such a row is computed in float32, so its pre-activations are infinities of the correct sign and
// saturate the gates. A weight that was quantized to zero contributes 0, because 0 * inf would give
// NaN where the original weight does not.
#pragma once

#include "gemm/quantization.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Row>
FASTLSTM_INLINE bool has_infinity(const Row& row) {
  Mask<FloatVec> is_infinite{};
  for_each_vector(row, [&](FloatVec v) { is_infinite |= clear_sign_bit(v) == __builtin_inff(); });
  return sum_lanes(is_infinite) != 0;
}

// out[j] += the sum over k of get_value(k) * weight[k][j], for j in `n_range`. load_weights(k, j)
// returns the vector that starts at weight[k][j]. At least one value must be infinite.
template <class GetValue, class LoadWeights>
FASTLSTM_INLINE void accumulate_infinite_row(Index k_size, GetValue get_value,
                                             LoadWeights load_weights, Range n_range, float* out) {
  Range nonfinite_range{0, k_size};
  while (__builtin_isfinite(get_value(nonfinite_range.begin))) ++nonfinite_range.begin;
  while (__builtin_isfinite(get_value(nonfinite_range.end - 1))) --nonfinite_range.end;

  for (Index j = n_range.begin; j < n_range.end; j += kLanes<float>) {
    FloatVec accumulators = load_up_to(out + j, n_range.end - j);
    for (Index k = nonfinite_range.begin; k < nonfinite_range.end; ++k) {
      const float value = get_value(k);
      if (__builtin_isfinite(value)) continue;
      const FloatVec weights = load_weights(k, j);
      const FloatVec products = value * weights;
      accumulators += __builtin_isnan(value) ? products : weights == 0 ? FloatVec{} : products;
    }
    // The finite values matter only in a column whose weight is zero for every infinity.
    if (sum_lanes(clear_sign_bit(accumulators) < __builtin_inff()) != 0) {
      for (Index k = 0; k < k_size; ++k) {
        const float value = get_value(k);
        if (__builtin_isfinite(value)) accumulators += value * load_weights(k, j);
      }
    }
    store_up_to(out + j, accumulators, n_range.end - j);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
