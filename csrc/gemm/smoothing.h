// Per-channel smoothing scales, as in SmoothQuant.
//
// A GEMM is unchanged if column k of lhs is multiplied by scales[k] and row k of rhs is divided by
// it. With scales[k] = RMS(rhs row k), the magnitude of each lhs value reflects its effect on the
// output, so one quantization scale per lhs row suits features of any magnitude.
#pragma once

#include "gemm/quantization.h"

namespace fastlstm::FASTLSTM_ISA {

inline void compute_rms_row_major(const UnpackedMatrix<float>& matrix, Range k_range,
                                  float* scales) {
  const float factor = 1 / __builtin_sqrtf(float(matrix.n));
  for (Index k = k_range.begin; k < k_range.end; ++k) {
    scales[k] =
        compute_absmax_and_norm(RowView{matrix.pointers[k] + matrix.offset, matrix.n}, factor).norm;
  }
}

// Only weights are column-major, so the squares need no guard against overflow or underflow.
inline void compute_rms_column_major(const UnpackedMatrix<float>& matrix, Range k_range,
                                     float* scales) {
  constexpr Index kColumnsPerPass = 8;
  for (Index k = k_range.begin; k < k_range.end; k += kLanes<float>) store(scales + k, FloatVec{});
  for (Index column_begin = 0; column_begin < matrix.n; column_begin += kColumnsPerPass) {
    const Index count = min_index(kColumnsPerPass, matrix.n - column_begin);
    for (Index k = k_range.begin; k < k_range.end; k += kLanes<float>) {
      FloatVec sum_of_squares{};
      FASTLSTM_UNROLL
      for (Index i = 0; i < kColumnsPerPass; ++i) {
        if (i >= count) break;
        const FloatVec v =
            load_up_to(matrix.pointers[column_begin + i] + matrix.offset + k, k_range.end - k);
        sum_of_squares = fma(v, v, sum_of_squares);
      }
      store(scales + k, load(scales + k) + sum_of_squares);
    }
  }
  // Any smoothing scale gives a correct result, so a mean square that is out of range can be
  // clamped.
  for (Index k = k_range.begin; k < k_range.end; k += kLanes<float>) {
    store(scales + k, sqrt(clamp(load(scales + k) / float(matrix.n), 1e-36f, 1e36f)));
  }
}

// `scales` and `inverse_scales` must be padded to a whole cache line.
inline void compute_smoothing_scales(const UnpackedMatrix<float>& matrix, Index task_index,
                                     Index task_count, float* scales, float* inverse_scales) {
  constexpr Index kLineElements = kCacheLineBytes / sizeof(float);
  const Range cache_lines =
      partition_range({0, ceil_div(matrix.k, kLineElements)}, task_index, task_count);
  const Range k_range{cache_lines.begin * kLineElements,
                      min_index(cache_lines.end * kLineElements, matrix.k)};
  if (matrix.is_column_major) {
    compute_rms_column_major(matrix, k_range, scales);
  } else {
    compute_rms_row_major(matrix, k_range, scales);
  }
  for (Index k = k_range.begin; k < k_range.end; k += kLanes<float>) {
    // The RMS of a non-finite row is NaN, which would propagate to all columns. Use a scale of 1.
    const FloatVec rms = load_up_to(scales + k, k_range.end - k);
    const FloatVec scale = rms == rms ? clamp(rms, kMinScale, 1 / kMinScale) : splat<FloatVec>(1);
    store(scales + k, scale);
    store(inverse_scales + k, 1 / scale);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
