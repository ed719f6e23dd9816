// Copy, add and reduce operations on matrix rows.
#pragma once

#include "gemm/gemm.h"
#include "simd/vector.h"

namespace fastlstm::FASTLSTM_ISA {

// destination = source, or destination += source if Add.
template <class T, bool Add>
void copy_or_add_rows(RowPointers<T> source, RowPointers<T> destination, Index row_count,
                      Range columns) {
  for (Index r = 0; r < row_count; ++r) {
    const T* source_row = source.pointers[r] + source.offset;
    T* destination_row = destination.pointers[r] + destination.offset;
    const auto process_vector = [&](Index j, Index count) {
      Vec<T> v = load_up_to(source_row + j, count);
      if constexpr (Add) v += load_up_to(destination_row + j, count);
      store_up_to(destination_row + j, v, count);
    };
    Index j = columns.begin;
    for (; j + kLanes<T> <= columns.end; j += kLanes<T>) process_vector(j, kLanes<T>);
    if (j < columns.end) process_vector(j, columns.end - j);
  }
}

// Adds the column sums of `row_count` rows to `totals`. columns.begin must be a multiple of the
// lane count, and `totals` must be padded to a whole vector. Only kRowsPerPartialSum rows at a time
// are summed in T, because these sums suffer from cancellation.
template <class T>
void sum_rows(const T* data, Index stride, Index row_count, Range columns, double* totals) {
  constexpr Index kRowsPerPartialSum = 8;
  using WideVec = typename VectorTraits<double, kLanes<T>>::Unaligned;
  for (Index begin = 0; begin < row_count; begin += kRowsPerPartialSum) {
    for (Index j = columns.begin; j < columns.end; j += kLanes<T>) {
      const auto load_row = [&](Index r) {
        return r < row_count ? load_up_to(data + r * stride + j, columns.end - j) : Vec<T>{};
      };
      const auto sum_four_rows = [&](Index r) {
        return (load_row(r) + load_row(r + 1)) + (load_row(r + 2) + load_row(r + 3));
      };
      *reinterpret_cast<WideVec*>(totals + j) +=
          __builtin_convertvector(sum_four_rows(begin) + sum_four_rows(begin + 4), WideVec);
    }
  }
}

// totals[bins[r]] += the squared norm of row r. Uses double to avoid underflow and overflow.
template <class T>
void add_squared_norms(RowPointers<T> rows, Index count, Index width, const Index* bins,
                       double* totals) {
  DoubleVec sum{};
  for (Index r = 0; r < count; ++r) {
    const T* row = rows.pointers[r] + rows.offset;
    DoubleVec row_sum{};
    for (Index j = 0; j < width; j += kLanes<T>) {
      const auto widened =
          __builtin_convertvector(load_up_to(row + j, width - j), Vec<double, kLanes<T>>);
      DoubleVec halves[sizeof(widened) / sizeof(DoubleVec)];
      __builtin_memcpy(halves, &widened, sizeof(widened));
      for (const DoubleVec half : halves) row_sum = fma(half, half, row_sum);
    }
    sum += row_sum;
    if (r + 1 < count && bins[r + 1] == bins[r]) continue;
    totals[bins[r]] += sum_lanes(sum);
    sum = DoubleVec{};
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
