// The GEMM microkernel: one k-block of a register tile of RowCount rows by VectorCount vectors.
#pragma once

#include "gemm/gemm.h"
#include "simd/vector.h"

namespace fastlstm::FASTLSTM_ISA {

// 6 x 4 accumulators, 4 weight vectors and 1 broadcast fit 32 registers; 6 x 2, 2 and 1 fit 16.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisterCount / 8;

template <class T>
constexpr Index kPanelWidth = kPanelVectors * kLanes<T>;

// Tiles with few rows span several panels: two FMA units with a latency of 4 need 8 independent
// accumulators.
constexpr int kMaxTileVectors = 8;
constexpr int get_max_tile_vectors(Index row_count) {
  return row_count == 1               ? kMaxTileVectors
         : row_count <= kTileRows / 2 ? 2 * kPanelVectors
                                      : kPanelVectors;
}

// A single trailing vector would be latency-bound, so it is merged into the preceding panel, in a
// tile with fewer rows: 5 x 5 fits 32 registers, and 4 x 3 fits 16.
constexpr int kWideTileRows = kRegisterCount > 16 ? 5 : 4;

// The scales and offsets that convert int32 accumulators to floats.
struct DequantizationParams {
  const float* row_scales;
  const float* row_offsets;
  const float* column_scales;
  const float* column_sums;
  // The initial accumulator is row_bias[i] + column_bias[j]. Null disables the Winograd
  // microkernel.
  const std::int32_t* row_bias = nullptr;
  const std::int32_t* column_bias = nullptr;
};

// Winograd's inner product: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, where the last two
// terms depend on only one row or one column. It replaces one multiplication with two additions,
// which is faster on a core with four vector units of which two multiply. Each iteration processes
// two words this way and a third directly, which uses all four units. It is exact for 15-bit
// integers.
constexpr int kWinogradUnrollK = 3;
// 5 x 4 accumulators, 8 weight vectors, 2 broadcasts and 2 sums fit 32 registers.
constexpr int kWinogradTileRows = 5;
constexpr bool supports_winograd(Index row_count, Index vector_count) {
  return 4 <= row_count && row_count <= kWinogradTileRows && 3 <= vector_count &&
         vector_count <= kPanelVectors;
}

// Math is the arithmetic policy of a numeric format: the types Real and Operand, accumulate and
// apply_epilogue. If Math::kGroupWords is not 0, the accumulators are narrow: they sum one group of
// that many words, and are then added to wide totals by Math::widen. In the packed rhs, each group
// is preceded by a row of initial accumulators.
template <int GroupWords>
constexpr Index count_packed_rows(Index word_count) {
  if constexpr (GroupWords > 0) return word_count + ceil_div(word_count, GroupWords);
  return word_count;
}

template <int GroupWords>
constexpr Index get_packed_row(Index word) {
  return count_packed_rows<GroupWords>(word + 1) - 1;
}

template <class Math, class T = typename Math::Real, class Operand = typename Math::Operand>
struct MicrokernelParams {
  RowPointers<Operand> lhs;
  Index lhs_stride;
  Index k;  // the packed rows of rhs
  const Operand* rhs;
  Index panel_stride;
  RowPointers<T> out;
  const T* initial_row;     // added to every row of the result; null accumulates into `out`
  Index last_vector_lanes;  // the valid lanes of the last vector
  const char* prefetch;     // the first address to prefetch
  Index prefetch_stride;    // in bytes per step of k
  DequantizationParams scales;
};

template <class Math, int RowCount, int VectorCount, bool UseWinograd>
void gemm_microkernel(const MicrokernelParams<Math>& tile) {
  using T = typename Math::Real;
  using Operand = typename Math::Operand;
  using V = Vec<Operand>;
  V accumulators[RowCount][VectorCount];
  V totals_storage[RowCount][VectorCount];
  V(*totals)[VectorCount] = totals_storage;
  const Operand* lhs[RowCount];
  FASTLSTM_UNROLL
  for (int r = 0; r < RowCount; ++r) {
    lhs[r] = tile.lhs.pointers[r] + tile.lhs.offset;
    FASTLSTM_UNROLL
    for (int v = 0; v < VectorCount; ++v) {
      accumulators[r][v] = totals[r][v] = V{};
      if constexpr (UseWinograd) {
        using Unsigned = Vec<std::uint32_t>;  // intermediate sums may wrap modulo 2^32
        accumulators[r][v] = V(Unsigned(load(tile.scales.column_bias + v * kLanes<T>)) +
                               std::uint32_t(tile.scales.row_bias[r]));
      }
    }
  }

  // Prefetch the output: it may not be cached, and the k loop exceeds the out-of-order window.
  if constexpr (RowCount >= 4) {
    FASTLSTM_UNROLL
    for (int r = 0; r < RowCount; ++r) {
      const T* const out = tile.out.pointers[r] + tile.out.offset;
      FASTLSTM_UNROLL
      for (int i = 0; i < VectorCount * kLanes<T>; i += kCacheLineBytes / sizeof(T))
        __builtin_prefetch(out + i);
      __builtin_prefetch(out + VectorCount * kLanes<T> - 1);
    }
  }

  const Operand* rhs = tile.rhs;
  const char* prefetch = tile.prefetch;
  const auto load_rhs = [&](int v, int word = 0) {
    return load(rhs + word * kPanelWidth<T> + v / kPanelVectors * tile.panel_stride +
                v % kPanelVectors * kLanes<T>);
  };
  const Operand* const end = rhs + tile.k * kPanelWidth<T>;
  Index k = 0;
  const auto prefetch_line = [&]() __attribute__((always_inline)) {
    if constexpr (VectorCount > RowCount) return;
    __builtin_prefetch(prefetch, 0, 2);
    prefetch += tile.prefetch_stride;
  };
  const auto accumulate_word = [&]() __attribute__((always_inline)) {
    if constexpr (Math::kGroupWords == 0) prefetch_line();
    // Keep the operand with fewer vectors in registers, and stream the other.
    if constexpr (VectorCount <= RowCount) {
      V rhs_vector[VectorCount];
      FASTLSTM_UNROLL
      for (int v = 0; v < VectorCount; ++v) rhs_vector[v] = load_rhs(v);
      FASTLSTM_UNROLL
      for (int r = 0; r < RowCount; ++r) {
        const V lhs_broadcast = splat<V>(lhs[r][k]);
        FASTLSTM_UNROLL
        for (int v = 0; v < VectorCount; ++v)
          accumulators[r][v] = Math::accumulate(lhs_broadcast, rhs_vector[v], accumulators[r][v]);
      }
    } else {
      V lhs_broadcast[RowCount];
      FASTLSTM_UNROLL
      for (int r = 0; r < RowCount; ++r) lhs_broadcast[r] = splat<V>(lhs[r][k]);
      FASTLSTM_UNROLL
      for (int v = 0; v < VectorCount; ++v) {
        const V rhs_vector = load_rhs(v);
        FASTLSTM_UNROLL
        for (int r = 0; r < RowCount; ++r)
          accumulators[r][v] = Math::accumulate(lhs_broadcast[r], rhs_vector, accumulators[r][v]);
      }
    }
    k += tile.lhs_stride;
    rhs += kPanelWidth<T>;
  };
  if constexpr (UseWinograd) {
    for (Index iterations = tile.k / kWinogradUnrollK; iterations > 0; --iterations) {
      V rhs0[VectorCount], rhs1[VectorCount];
      FASTLSTM_UNROLL
      for (int v = 0; v < VectorCount; ++v) rhs0[v] = load_rhs(v), rhs1[v] = load_rhs(v, 1);
      FASTLSTM_UNROLL
      for (int r = 0; r < RowCount; ++r) {
        const V a0 = splat<V>(lhs[r][k]);
        const V a1 = splat<V>(lhs[r][k + tile.lhs_stride]);
        FASTLSTM_UNROLL
        for (int v = 0; v < VectorCount; ++v) {
          accumulators[r][v] =
              Math::accumulate(Math::add_int16_lanes(a0, rhs1[v]),
                               Math::add_int16_lanes(a1, rhs0[v]), accumulators[r][v]);
        }
      }
      __builtin_prefetch(prefetch, 0, 2);
      __builtin_prefetch(prefetch + tile.prefetch_stride, 0, 2);
      prefetch += 2 * tile.prefetch_stride;
      k += 2 * tile.lhs_stride;
      rhs += 2 * kPanelWidth<T>;
      accumulate_word();
    }
    while (rhs != end) accumulate_word();
  } else if constexpr (Math::kGroupWords > 0) {
    const auto accumulate_group = [&](auto accumulate_words) __attribute__((always_inline)) {
      FASTLSTM_UNROLL
      for (int v = 0; v < VectorCount; ++v) {
        FASTLSTM_UNROLL
        for (int r = 0; r < RowCount; ++r) accumulators[r][v] = load_rhs(v);
      }
      // This loop is limited by its instruction count, so tiles with nothing to prefetch skip it.
      if (tile.prefetch_stride != 0) {
        FASTLSTM_UNROLL
        for (int row = 0; row <= Math::kGroupWords; ++row) prefetch_line();
      }
      rhs += kPanelWidth<T>;
      accumulate_words();
      // An opaque address keeps the totals in memory, so that the accumulators have the registers.
      __asm__("" : "+r"(totals));
      FASTLSTM_UNROLL
      for (int r = 0; r < RowCount; ++r) {
        FASTLSTM_UNROLL
        for (int v = 0; v < VectorCount; ++v)
          totals[r][v] = Math::widen(accumulators[r][v], totals[r][v]);
      }
    };
    while (end - rhs > Math::kGroupWords * kPanelWidth<T>) {
      accumulate_group([&]() __attribute__((always_inline)) {
        FASTLSTM_UNROLL
        for (int word = 0; word < Math::kGroupWords; ++word) accumulate_word();
      });
    }
    if (rhs != end) {
      accumulate_group([&]() __attribute__((always_inline)) {
        do accumulate_word();
        while (rhs != end);
      });
    }
  } else {
    do accumulate_word();
    while (rhs != end);
  }

  const Index last_vector_lanes = tile.last_vector_lanes;
  const DequantizationParams scales = Math::kIsQuantized ? tile.scales : DequantizationParams{};
  FASTLSTM_UNROLL
  for (int r = 0; r < RowCount; ++r) {
    T* out = tile.out.pointers[r] + tile.out.offset;
    const T* initial_row = tile.initial_row ? tile.initial_row : out;
    FASTLSTM_UNROLL
    for (int v = 0; v < VectorCount; ++v) {
      const Index lanes = v + 1 < VectorCount ? kLanes<T> : last_vector_lanes;
      const Index offset = v * kLanes<T>;
      const V final_accumulators = Math::kGroupWords > 0 ? totals[r][v] : accumulators[r][v];
      store_up_to(out + offset,
                  Math::apply_epilogue(load_up_to(initial_row + offset, lanes), final_accumulators,
                                       scales, r, offset),
                  lanes);
    }
  }
}

template <class Math>
using Microkernel = void (*)(const MicrokernelParams<Math>&);

template <class Math, int RowCount, int VectorCount, bool UseWinograd>
constexpr Microkernel<Math> select_microkernel() {
  if constexpr (VectorCount <= get_max_tile_vectors(RowCount) ||
                (VectorCount == kPanelVectors + 1 && RowCount <= kWideTileRows)) {
    return gemm_microkernel < Math, RowCount, VectorCount,
           UseWinograd && supports_winograd(RowCount, VectorCount) > ;
  }
  return nullptr;
}

template <class Math, int... Shape>
void dispatch_microkernel(const MicrokernelParams<Math>& tile, Index row_count, Index vector_count,
                          std::integer_sequence<int, Shape...>) {
  static constexpr Microkernel<Math> kMicrokernels[][2] = {
      {select_microkernel<Math, Shape / kMaxTileVectors + 1, Shape % kMaxTileVectors + 1, false>(),
       select_microkernel<Math, Shape / kMaxTileVectors + 1, Shape % kMaxTileVectors + 1,
                          Math::kHasWinograd>()}...};
  kMicrokernels[(row_count - 1) * kMaxTileVectors + vector_count - 1]
               [Math::kHasWinograd && tile.scales.row_bias](tile);
}

template <class Math>
void dispatch_microkernel(const MicrokernelParams<Math>& tile, Index row_count,
                          Index vector_count) {
  dispatch_microkernel(tile, row_count, vector_count,
                       std::make_integer_sequence<int, kTileRows * kMaxTileVectors>{});
}

}  // namespace fastlstm::FASTLSTM_ISA
