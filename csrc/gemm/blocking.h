// Cache blocking: the loops over n-blocks, k-blocks and row tiles around the microkernel.
#pragma once

#include "gemm/microkernel.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Math, class T>
FASTLSTM_INLINE void assign_next_prefetch(PrefetchQueue<T>& prefetch_queue,
                                          MicrokernelParams<Math>& tile) {
  auto& request = prefetch_queue.requests[prefetch_queue.requests[0].count == 0];
  if (request.count == 0) return;
  const Index element_count =
      min_index(request.width - request.issued_count, tile.k * kCacheLineBytes / Index(sizeof(T)));
  tile.prefetch = reinterpret_cast<const char*>(*request.rows.pointers) +
                  (request.rows.offset + request.issued_count) * Index(sizeof(T));
  // The shift may overestimate the stride, but an integer division is too slow for tiles with a
  // small k.
  const int log2_k = 31 - __builtin_clz(unsigned(tile.k));
  tile.prefetch_stride =
      min_index(kCacheLineBytes, (element_count * Index(sizeof(T)) >> log2_k) + 1);
  request.issued_count += element_count;
  if (request.issued_count == request.width)
    request = {{request.rows.pointers + 1, request.rows.offset}, request.count - 1, request.width};
}

// Computes columns [n_begin, n_begin + n_size) of `rows`. All row tiles reuse one k-block of rhs
// from L1 while they prefetch the next k-block.
template <class Math, class T, class Operand>
FASTLSTM_INLINE void matmul_n_block(const GemmParams<T, Operand>& params, Range rows,
                                    const DequantizationParams& scales, Index n_begin,
                                    Index n_size) {
  alignas(kCacheLineBytes) static constexpr T kZeros[kMaxTileVectors * kLanes<T>] = {};
  const Index k_size = params.rhs.k;
  const Index vector_count = ceil_div(n_size, kLanes<T>);
  const bool uses_winograd =
      Math::kHasWinograd && scales.row_bias && supports_winograd(kWinogradTileRows, vector_count);
  const Index tile_count = uses_winograd ? ceil_div(size(rows), kWinogradTileRows)
                           : vector_count == kPanelVectors + 1 ? ceil_div(size(rows), kWideTileRows)
                                                               : ceil_div(size(rows), kTileRows);
  // Balance the tile heights: 8 rows run faster as 4 + 4 than as 6 + 2.
  const Index tile_rows =
      tile_count == 1 ? size(rows) : unsigned(size(rows)) / unsigned(tile_count);
  const Index remainder_rows = size(rows) - tile_rows * tile_count;

  MicrokernelParams<Math> tile;
  tile.lhs_stride = params.lhs_stride;
  tile.panel_stride = k_size * kPanelWidth<T>;
  tile.rhs =
      params.rhs.data + n_begin / kPanelWidth<T> * tile.panel_stride + n_begin % kPanelWidth<T>;
  tile.last_vector_lanes = n_size - (vector_count - 1) * kLanes<T>;
  tile.initial_row = params.init == AccumulatorInit::kBias   ? params.bias + n_begin
                     : params.init == AccumulatorInit::kZero ? kZeros
                                                             : nullptr;
  constexpr Index kBlockRows = count_packed_rows<Math::kGroupWords>(kKBlockSize);
  for (Index k = 0; k < k_size; k += kBlockRows) {
    tile.k = min_index(kBlockRows, k_size - k);
    const Operand* next_rhs = tile.rhs + tile.k * kPanelWidth<T>;
    const bool moves_to_previous_panel = params.reverse_panel_order && k + tile.k == k_size;
    const char* prefetch =
        reinterpret_cast<const char*>(next_rhs - moves_to_previous_panel * 2 * tile.panel_stride);
    for (Index t = 0, row = rows.begin; t < tile_count; ++t) {
      const Index count = tile_rows + (t < remainder_rows);
      tile.lhs = {params.lhs.pointers + row, params.lhs.offset + k * params.lhs_stride};
      tile.out = {params.out.pointers + row, params.out.offset + n_begin};
      constexpr Index kLinesPerK = ceil_div(kPanelVectors * kVectorBytes, kCacheLineBytes);
      tile.prefetch = prefetch + min_index(t, kLinesPerK - 1) * tile.k * kCacheLineBytes;
      tile.prefetch_stride = Math::kGroupWords > 0 && t >= kLinesPerK ? 0 : kCacheLineBytes;
      if (params.prefetch_queue && (t >= kLinesPerK || params.prefetch_queue->weights_are_cached)) {
        assign_next_prefetch(*params.prefetch_queue, tile);
      }
      if constexpr (Math::kIsQuantized) {
        tile.scales = {scales.row_scales + row, scales.row_offsets + row,
                       scales.column_scales + n_begin, scales.column_sums + n_begin};
        if (uses_winograd) {
          tile.scales.row_bias = scales.row_bias + row;
          tile.scales.column_bias = scales.column_bias + n_begin;
        }
      }
      dispatch_microkernel(tile, count, vector_count);
      row += count;
    }
    tile.rhs = next_rhs;
    tile.initial_row = nullptr;
  }
}

template <class Math, class T = typename Math::Real>
void matmul_rows(const GemmParams<T, typename Math::Operand>& params, Range rows,
                 const DequantizationParams& scales = {}) {
  const auto [begin, end] = params.n_range;
  // If rhs exceeds L1, one sequential stream of wide panels is prefetched faster than two.
  const bool use_single_panel = kPanelWidth<T> * sizeof(T) >= 4 * kCacheLineBytes &&
                                size(rows) == 1 &&
                                (end - begin) * params.rhs.k * Index(sizeof(T)) > kL1Bytes;
  const Index n_block =
      use_single_panel ? kPanelWidth<T> : get_max_tile_vectors(size(rows)) * kLanes<T>;
  // A tile that starts inside a panel must end in that panel.
  const Index aligned_begin = min_index(round_up(begin, kPanelWidth<T>), end);
  if (begin < aligned_begin)
    matmul_n_block<Math>(params, rows, scales, begin, aligned_begin - begin);
  Index blocked_width = (end - aligned_begin + n_block - 1) & -n_block;
  // A single trailing vector is merged into the last n-block, unless the Winograd microkernel runs:
  // that one has no registers for it.
  const bool uses_winograd = Math::kHasWinograd && scales.row_bias;
  if (!uses_winograd && n_block == kPanelWidth<T> && blocked_width > n_block &&
      end - aligned_begin <= blocked_width - n_block + kLanes<T>)
    blocked_width -= n_block;
  for (Index offset = 0; offset < blocked_width; offset += n_block) {
    const Index n_begin =
        aligned_begin + (params.reverse_panel_order ? blocked_width - n_block - offset : offset);
    matmul_n_block<Math>(
        params, rows, scales, n_begin,
        n_begin + n_block == aligned_begin + blocked_width ? end - n_begin : n_block);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
