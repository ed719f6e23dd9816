// GEMMs whose rhs is used only once, so that packing the whole matrix would not be amortized.
#pragma once

#include "gemm/floating_point.h"

namespace fastlstm::FASTLSTM_ISA {

// Accumulates elements [k, k + count) of one lhs row for one vector of columns, transposing rhs in
// registers.
template <bool IsFullBlock, class T>
FASTLSTM_INLINE Vec<T> accumulate_transposed_block(Vec<T> accumulators, const T* lhs,
                                                   const T* const* columns, Index k, Index count) {
  Vec<T> block_vectors[kLanes<T>];
  FASTLSTM_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    block_vectors[i] =
        IsFullBlock ? load(columns[i] + k) : load_partial(columns[i] + k, int(count));
  }
  transpose(block_vectors);
  FASTLSTM_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (IsFullBlock || i < count)
      accumulators = fma(splat<Vec<T>>(lhs[k + i]), block_vectors[i], accumulators);
  }
  return accumulators;
}

// With m = 1 each weight is used once, so nothing is packed. The summation order is the
// microkernel's.
template <class T>
void gemv_column_major(const GemmParams<T>& params, RowPointers<const T> rhs) {
  constexpr int lanes = kLanes<T>;
  const T* lhs = params.lhs.pointers[0] + params.lhs.offset;
  const Index k_size = params.rhs.k;
  for (Index n_begin = params.n_range.begin; n_begin < params.n_range.end; n_begin += lanes) {
    const Index n_size = params.n_range.end - n_begin;
    const T* columns[lanes];
    // The results of padding columns are never stored, so any readable memory can replace them.
    for (int i = 0; i < lanes; ++i)
      columns[i] = rhs.pointers[n_begin + i] ? rhs.pointers[n_begin + i] + rhs.offset : lhs;
    T* out = params.out.pointers[0] + params.out.offset + n_begin;
    const T* initial = params.init == AccumulatorInit::kBias ? params.bias + n_begin : out;
    Vec<T> total = params.init == AccumulatorInit::kZero ? Vec<T>{} : load_up_to(initial, n_size);
    for (Index k = 0; k < k_size;) {
      const Index end = min_index(k + kKBlockSize, k_size);
      Vec<T> accumulators{};
      for (; k + lanes <= end; k += lanes)
        accumulators = accumulate_transposed_block<true>(accumulators, lhs, columns, k, lanes);
      if (k < end)
        accumulators = accumulate_transposed_block<false>(accumulators, lhs, columns, k, end - k);
      total += accumulators;
      k = end;
    }
    store_up_to(out, total, n_size);
  }
}

// Packs one k-block at a time into L1 and runs the same microkernels, so the result is bitwise
// identical.
template <class T>
void matmul_unpacked(const GemmParams<T>& params, const UnpackedMatrix<T>& rhs) {
  if (params.m == 1 && params.lhs_stride == 1 && rhs.is_column_major) {
    return gemv_column_major<T>(params, {rhs.pointers, rhs.offset});
  }
  static_assert(kKBlockSize * kPanelWidth<T> * sizeof(T) <= kWorkspaceBytes);
  T* const buffer = static_cast<T*>(params.workspace);
  GemmParams<T> block_params = params;
  for (Index n_begin = params.n_range.begin; n_begin < params.n_range.end;
       n_begin += kPanelWidth<T>) {
    const Index n_size = min_index(kPanelWidth<T>, params.n_range.end - n_begin);
    block_params.n_range = {0, n_size};
    block_params.out.offset = params.out.offset + n_begin;
    block_params.bias = params.init == AccumulatorInit::kBias ? params.bias + n_begin : nullptr;
    for (Index k = 0; k < params.rhs.k; k += kKBlockSize) {
      const Index k_size = min_index(kKBlockSize, params.rhs.k - k);
      if (rhs.is_column_major) {
        pack_columns<T>({rhs.pointers + n_begin, rhs.offset + k}, {0, n_size}, k_size, buffer);
      } else {
        pack_rows<T>({rhs.pointers + k, rhs.offset + n_begin}, {0, k_size}, k_size, n_size, buffer);
      }
      block_params.lhs.offset = params.lhs.offset + k;
      block_params.rhs = {buffer, k_size, n_size};
      block_params.init = k ? AccumulatorInit::kAccumulate : params.init;
      FloatingPoint<T>::matmul(block_params);
    }
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
