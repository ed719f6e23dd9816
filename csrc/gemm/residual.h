// The forward GEMM for float weights in fixed point: the quantized weights, plus a second matrix of
// their quantization residuals. Only the residual pass reads the second matrix.
#pragma once

#include "gemm/fixed_point_packing.h"

namespace fastlstm::FASTLSTM_ISA {

// Math supplies kResidualScaleRatio and estimate_block_norm.
template <class Math>
struct WithResiduals {
  using Packing = FixedPointPacking<Math>;
  using PackedLayout = typename Math::PackedLayout;
  using KBlock = typename Math::KBlock;

  static Index get_packed_size(Index k_size, Index n_size) {
    return 2 * PackedLayout::get_packed_size(k_size, n_size);
  }

  static void pack(const UnpackedMatrix<float>& matrix, Index task_index, Index task_count,
                   float* packed) {
    const PackedLayout residuals = PackedLayout(packed, matrix.k, matrix.n).residuals();
    const auto pack_panel = [&](const KBlock& block, Index k_begin, Index column) {
      Packing::pack_panel(matrix, block, k_begin, column);
      const auto get_residual = [&](Index i) {
        return ResidualRowView<Encoding::kSigned>{
            Packing::get_column(matrix, i, k_begin, block.element_count),
            {block.column_scales[i], 0}};
      };
      const auto get_scale = [&](Index i) {
        return block.column_scales[i] * Math::kResidualScaleRatio + kMinScale;
      };
      Packing::pack_from_columns(residuals.get_block(k_begin), column, matrix.n, get_residual,
                                 get_scale);
    };
    Packing::pack_panels(matrix, task_index, task_count, packed, pack_panel);
  }

  // The RMS quantization error per element is its operand's scale / sqrt(12), and the other
  // operand's norm is its scale times estimate_block_norm. So the two scales of a k-block give the
  // RMS error of an output.
  static void finalize(const UnpackedMatrix<float>& matrix, float* packed) {
    const float error_per_scale_product =  // 0.41 is sqrt(2 / 12).
        0.41f * Math::estimate_block_norm(min_index(matrix.k, PackedLayout::kBlockElements));
    // A few very large weights dominate the smoothing scales, and the rest of their columns lose
    // precision. Above this ratio of max_scale to mean_scale, every row gets the residual pass.
    constexpr float kMaxScaleRatio = 6;
    const PackedLayout layout(packed, matrix.k, matrix.n);
    FloatVec max_scales{};
    FloatVec scale_sums{};
    for (Index k_begin = 0; k_begin < matrix.k; k_begin += PackedLayout::kBlockElements) {
      for (Index column = 0; column < layout.padded_n; column += kLanes<float>) {
        const FloatVec scales = load(layout.get_block(k_begin).column_scales + column);
        max_scales = max(max_scales, scales);
        scale_sums += scales;
      }
    }
    const float max_scale = max_lanes(max_scales);
    const float mean_scale =
        sum_lanes(scale_sums) / float(matrix.n * ceil_div(matrix.k, PackedLayout::kBlockElements));
    const float max_lhs_scale = matrix.tolerance / (error_per_scale_product * max_scale);
    auto& header = layout.header();
    header.has_residuals = true;
    header.max_lhs_scale = max_scale > kMaxScaleRatio * mean_scale ? 0 : max_lhs_scale;
    // In int8, the residual pass divides the error by about 60.
    constexpr float kMaxResidualScaleRatio = 16;
    // A non-finite weight gives NaN for all tokens, not only for those that stay quantized.
    header.float_fallback = __builtin_isnan(mean_scale) ? nullptr : matrix.float_fallback;
    header.float_columns = matrix.pointers;
    header.max_residual_scale = kMaxResidualScaleRatio * max_lhs_scale;
  }

  static constexpr GemmKernels<float> kGemmKernels = {
      .values_per_element = Math::kValuesPerWord,
      .get_packed_size = get_packed_size,
      .compute_smoothing_scales = compute_smoothing_scales,
      .pack = pack,
      .finalize = finalize,
      .matmul = Math::matmul};
};

}  // namespace fastlstm::FASTLSTM_ISA
