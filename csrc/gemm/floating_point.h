// The float32 and float64 GEMMs.
#pragma once

#include "gemm/blocking.h"

namespace fastlstm::FASTLSTM_ISA {

// Packs rows `k_range` of a row-major matrix of shape (k_size, n_size).
template <class T>
void pack_rows(RowPointers<const T> rows, Range k_range, Index k_size, Index n_size, T* packed) {
  for (Index k = k_range.begin; k < k_range.end; ++k) {
    const T* row = rows.pointers[k];
    T* destination = packed + k * kPanelWidth<T>;
    for (Index column_begin = 0; column_begin < n_size;
         column_begin += kPanelWidth<T>, destination += k_size * kPanelWidth<T>) {
      FASTLSTM_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Index column = column_begin + v * kLanes<T>;
        const bool is_valid = row && column < n_size;
        store(destination + v * kLanes<T>,
              is_valid ? load_up_to(row + rows.offset + column, n_size - column) : Vec<T>{});
      }
    }
  }
}

// Packs columns `n_range`, in whole vectors, of a column-major matrix with `k_size` rows.
template <class T>
void pack_columns(RowPointers<const T> columns, Range n_range, Index k_size, T* packed) {
  constexpr int lanes = kLanes<T>;
  for (Index column_begin = n_range.begin; column_begin < n_range.end; column_begin += lanes) {
    T* destination = packed + column_begin / kPanelWidth<T> * k_size * kPanelWidth<T> +
                     column_begin % kPanelWidth<T>;
    for (Index k = 0; k < k_size; k += lanes) {
      Vec<T> block_vectors[lanes];
      FASTLSTM_UNROLL
      for (int i = 0; i < lanes; ++i) {
        const T* column = columns.pointers[column_begin + i];
        block_vectors[i] = column ? load_up_to(column + columns.offset + k, k_size - k) : Vec<T>{};
      }
      transpose(block_vectors);
      FASTLSTM_UNROLL
      for (int i = 0; i < lanes; ++i) {
        if (k + i < k_size) store(destination + (k + i) * kPanelWidth<T>, block_vectors[i]);
      }
    }
  }
}

template <class T>
struct FloatingPoint {
  using Real = T;
  using Operand = T;
  static constexpr bool kIsQuantized = false;
  static constexpr bool kHasWinograd = false;
  static constexpr int kGroupWords = 0;

  static Vec<T> accumulate(Vec<T> lhs, Vec<T> rhs, Vec<T> accumulators) {
    return fma(lhs, rhs, accumulators);
  }
  static Vec<T> apply_epilogue(Vec<T> initial, Vec<T> accumulators, const DequantizationParams&,
                               int, Index) {
    return initial + accumulators;
  }

  static Index get_packed_size(Index k_size, Index n_size) {
    return k_size * round_up(n_size, kPanelWidth<T>);
  }

  static void pack(const UnpackedMatrix<T>& matrix, Index task_index, Index task_count, T* packed) {
    if (!matrix.is_column_major) {
      const Range rows = partition_range({0, matrix.k}, task_index, task_count);
      return pack_rows<T>({matrix.pointers, matrix.offset}, rows, matrix.k, matrix.n, packed);
    }
    const Range panels =
        partition_range({0, ceil_div(matrix.n, kPanelWidth<T>)}, task_index, task_count);
    pack_columns<T>({matrix.pointers, matrix.offset},
                    {panels.begin * kPanelWidth<T>, panels.end * kPanelWidth<T>}, matrix.k, packed);
  }

  static void matmul(const GemmParams<T>& params) {
    // lhs is read once per panel, so the rows of one part must fit in L2.
    constexpr Index kMaxLhsBytes = 192 << 10;
    constexpr Index kMinRowsPerPart = 8 * kTileRows;
    if (params.m <= kMinRowsPerPart) return matmul_rows<FloatingPoint>(params, {0, params.m});
    const Index max_rows =
        max_index(kMinRowsPerPart, kMaxLhsBytes / (params.rhs.k * Index(sizeof(T))));
    const Index part_count = ceil_div(params.m, max_rows);
    for (Index part_index = 0; part_index < part_count; ++part_index) {
      matmul_rows<FloatingPoint>(params, partition_range({0, params.m}, part_index, part_count));
    }
  }

  // A GEMM with lhs transposed: each lhs column is a GEMM row whose lhs_stride is the row stride.
  static void compute_outer_product(const OuterProductParams<T>& params) {
    constexpr Index kMaxColumns = kWorkspaceBytes / sizeof(T*);
    T** const columns = static_cast<T**>(params.workspace);
    T* const* const rows = params.lhs.pointers;
    for (Index column_begin = params.lhs_columns.begin; column_begin < params.lhs_columns.end;
         column_begin += kMaxColumns) {
      const Index count = min_index(kMaxColumns, params.lhs_columns.end - column_begin);
      for (Index i = 0; i < count; ++i) columns[i] = rows[0] + column_begin + i;
      for (int t = 0; t < params.target_count; ++t) {
        const PackedMatrix<T>& rhs = params.targets[t].rhs;
        matmul({.m = count,
                .n_range = {0, rhs.n},
                .lhs = {columns, params.lhs.offset},
                .rhs = rhs,
                .out = {params.targets[t].out + column_begin, 0},
                .init = params.init,
                .lhs_stride = rhs.k > 1 ? rows[1] - rows[0] : 0});
      }
    }
  }

  static constexpr GemmKernels<T> kGemmKernels = {.values_per_element = 1,
                                                  .get_packed_size = get_packed_size,
                                                  .pack = pack,
                                                  .matmul = matmul,
                                                  .compute_outer_product = compute_outer_product};
};

}  // namespace fastlstm::FASTLSTM_ISA
