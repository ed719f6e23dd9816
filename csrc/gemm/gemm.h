// The parameters of the GEMM kernels. Plain data, shared by all ISAs.
#pragma once

#include <cstdint>

#include "range.h"

namespace fastlstm {

// Each dot product is split into k-blocks of this size, each accumulated from zero and then added
// in order. That halves the error of sequential summation, and makes the result bitwise independent
// of tile shapes and thread counts.
constexpr Index kKBlockSize = 128;

// The GEMM workspace of one thread. It is not on the stack, because a thread's stack may be this
// small.
constexpr Index kWorkspaceBytes = 32 << 10;

// Row i starts at pointers[i] + offset, so sorted, masked and strided rows need no copy.
template <class T>
struct RowPointers {
  T* const* pointers;
  Index offset;
};

template <class T, class Operand = T>
struct GemmParams;
template <class T>
struct UnpackedMatrix;
template <class T>
using UnpackedMatmul = void (*)(const GemmParams<T>&, const UnpackedMatrix<T>& rhs);

// A borrowed rhs matrix of shape (k, n), before packing.
template <class T>
struct UnpackedMatrix {
  const T* const* pointers;  // one per row, or per column if is_column_major; null means zeros
  bool is_column_major;
  Index k;
  Index n;
  Index offset = 0;  // added to each pointer

  // The remaining fields apply to quantized GEMMs. Column i of lhs is multiplied by
  // lhs_smoothing_scales[i], and row i of rhs by its inverse, rhs_smoothing_scales[i].
  const T* lhs_smoothing_scales = nullptr;
  const T* rhs_smoothing_scales = nullptr;
  // The columns of an already quantized matrix; `pointers` then points to their scales. If
  // lhs_smoothing_scales is null, the matrix was not smoothed and may use all 16 bits.
  const std::int16_t* const* integers = nullptr;
  // An lhs row whose quantization would add a larger RMS error to the output gets a residual pass.
  float tolerance = __builtin_inff();
  // If set, this multiplies the lhs rows for which a residual pass is not precise enough.
  // `pointers` and the values must then outlive the packed matrix.
  UnpackedMatmul<T> float_fallback = nullptr;
};

// A packed rhs matrix of shape (k, n). The values have the layout [panel][k][panel width], and the
// last panel is zero-padded. A quantized matrix also stores a header and scales.
template <class T>
struct PackedMatrix {
  const T* data;
  Index k;
  Index n;
};

// Memory rows that the next timesteps access. Each microkernel call prefetches part of one row,
// which overlaps the DRAM latency with the arithmetic.
template <class T>
struct PrefetchQueue {
  struct Request {
    RowPointers<T> rows;
    Index count;
    Index width;
    Index issued_count = 0;  // the elements of the first row that have been prefetched
  };
  Request requests[2];
  bool weights_are_cached;  // if false, the first tiles of each k-block prefetch weights instead
};

enum class AccumulatorInit { kZero, kBias, kAccumulate };

// out[i][j] = init + sum over k of lhs[i][k * lhs_stride] * rhs[k][j], for i < m and j in n_range
template <class T, class Operand>
struct GemmParams {
  Index m;
  Range n_range;  // n_range.begin is a multiple of the lane count
  RowPointers<Operand> lhs;
  PackedMatrix<Operand> rhs = {};
  RowPointers<T> out;
  AccumulatorInit init;
  const T* bias = nullptr;
  Index lhs_stride = 1;
  // Iterates over the panels in reverse, to reuse those that the previous GEMM left in the cache.
  bool reverse_panel_order = false;
  PrefetchQueue<T>* prefetch_queue = nullptr;
  void* workspace = nullptr;  // kWorkspaceBytes; required for a quantized or unpacked rhs
};

// For each target, out[j][k] = init + sum over t of lhs[t][j] * rhs[t][k]. This computes a weight
// gradient: t is the token, lhs the pre-activation gradients, and rhs the inputs of the forward
// GEMM.
template <class T>
struct OuterProductParams {
  static constexpr Index kMaxTargets = 2;

  struct Target {
    PackedMatrix<T> rhs;
    T* const* out;  // one row per lhs column
  };

  RowPointers<T> lhs;  // the rows must have a constant stride
  Range lhs_columns;   // lhs_columns.begin is a multiple of the lane count
  const T* lhs_smoothing_scales;
  Target targets[kMaxTargets];
  int target_count;
  AccumulatorInit init;
  void* workspace;
};

// The packing and GEMM functions of one numeric format. Weights are packed from columns for the
// forward GEMM, and from rows for the transposed GEMM of the backward pass. A function with a
// `task_index` does one of `task_count` equal parts of the work.
template <class T>
struct GemmKernels {
  Index values_per_element;  // sizeof(T) divided by the size of a packed value
  Index (*get_packed_size)(Index k_size, Index n_size);
  // Computes the RMS of each row of `matrix`, and its inverse. Null if the format does not smooth.
  void (*compute_smoothing_scales)(const UnpackedMatrix<T>& matrix, Index task_index,
                                   Index task_count, T* scales, T* inverse_scales) = nullptr;
  void (*pack)(const UnpackedMatrix<T>& matrix, Index task_index, Index task_count, T* packed);
  // Runs after all packing tasks.
  void (*finalize)(const UnpackedMatrix<T>& matrix, T* packed) = nullptr;
  void (*matmul)(const GemmParams<T>&);
  // Null in a forward-only format.
  void (*compute_outer_product)(const OuterProductParams<T>&) = nullptr;
};

}  // namespace fastlstm
