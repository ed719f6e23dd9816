// Quantized weights on an ISA without faster integer kernels. The weights are dequantized to
// float32 during packing, and lhs is not quantized.
#pragma once

#include "gemm/floating_point.h"
#include "gemm/infinite_rows.h"

namespace fastlstm::FASTLSTM_ISA {

struct Dequantized {
  using Float32 = FloatingPoint<float>;
  static constexpr Index kPanelColumns = kPanelWidth<float>;

  // Runs once per layer, so it is not vectorized.
  static void pack(const UnpackedMatrix<float>& matrix, Index task_index, Index task_count,
                   float* packed) {
    const Range panels =
        partition_range({0, ceil_div(matrix.n, kPanelColumns)}, task_index, task_count);
    for (Index column = panels.begin * kPanelColumns; column < panels.end * kPanelColumns;
         ++column) {
      const std::int16_t* const integers = matrix.integers[column];
      float* const destination =
          packed + column / kPanelColumns * matrix.k * kPanelColumns + column % kPanelColumns;
      for (Index k = 0; k < matrix.k; ++k) {
        const float smoothing_scale =
            matrix.lhs_smoothing_scales ? matrix.lhs_smoothing_scales[k] : 1;
        destination[k * kPanelColumns] =
            integers ? float(integers[k]) * *matrix.pointers[column] * smoothing_scale : 0;
      }
    }
  }

  static void matmul_infinite_row(const GemmParams<float>& params, Index row) {
    const float* const values = params.lhs.pointers[row] + params.lhs.offset;
    float* const out = params.out.pointers[row] + params.out.offset;
    if (params.init != AccumulatorInit::kAccumulate) {
      for (Index j = params.n_range.begin; j < params.n_range.end; ++j)
        out[j] = params.init == AccumulatorInit::kBias ? params.bias[j] : 0;
    }
    const Index k_size = params.rhs.k;
    const auto get_value = [&](Index k) { return values[k]; };
    const auto load_weights = [&](Index k, Index column) {
      return load(params.rhs.data + (column / kPanelColumns * k_size + k) * kPanelColumns +
                  column % kPanelColumns);
    };
    accumulate_infinite_row(k_size, get_value, load_weights, params.n_range, out);
  }

  // Each run of consecutive finite rows is one float32 GEMM.
  static void matmul(const GemmParams<float>& params) {
    const auto is_infinite = [&](Index row) {
      return has_infinity(RowView{params.lhs.pointers[row] + params.lhs.offset, params.rhs.k});
    };
    for (Index begin = 0; begin < params.m;) {
      Index end = begin;
      while (end < params.m && !is_infinite(end)) ++end;
      GemmParams<float> finite_params = params;
      finite_params.m = end - begin;
      finite_params.lhs.pointers += begin;
      finite_params.out.pointers += begin;
      if (end > begin) Float32::matmul(finite_params);
      if (end < params.m) matmul_infinite_row(params, end);
      begin = end + 1;
    }
  }

  static constexpr GemmKernels<float> kGemmKernels = {.values_per_element = 1,
                                                      .get_packed_size = Float32::get_packed_size,
                                                      .pack = pack,
                                                      .matmul = matmul};
};

}  // namespace fastlstm::FASTLSTM_ISA
