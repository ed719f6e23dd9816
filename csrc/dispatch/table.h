// Function pointer tables for all the code that is compiled once per ISA.
#pragma once

#include "fastlstm/engine.h"
#include "gemm/gemm.h"
#include "training/arguments.h"

namespace fastlstm {

class ProgramBuilder;

template <class T>
struct KernelTable {
  Index lanes;
  Index panel_width;
  GemmKernels<T> gemm;
  UnpackedMatmul<T> matmul_unpacked;
  void (*pack_rows)(RowPointers<const T> rows, Range k_range, Index k_size, Index n_size,
                    T* packed);
  void (*copy_rows)(RowPointers<T> source, RowPointers<T> destination, Index row_count,
                    Range columns);
  void (*add_rows)(RowPointers<T> source, RowPointers<T> destination, Index row_count,
                   Range columns);
  void (*sum_rows)(const T* data, Index stride, Index row_count, Range columns, double* totals);
  void (*add_squared_norms)(RowPointers<T> rows, Index count, Index width, const Index* bins,
                            double* totals);
  void (*activate)(const Activation&, const T* x, T* y, T* derivatives, Range elements);
  void (*compute_softmax_cross_entropy)(const CrossEntropyParams<T>&, Range rows);
  void (*apply_adam)(const AdamParams<T>&, Range elements);
};

struct FloatKernelTables {
  void (*build_cell_program)(ProgramBuilder&);
  KernelTable<float> float32;
  KernelTable<double> float64;
  GemmKernels<float> dequantized;
};

// Both are null if the ISA has no instruction for the format that is faster than float32.
struct FixedPointKernels {
  const GemmKernels<float>* gemm = nullptr;
  const GemmKernels<float>* gemm_with_residuals = nullptr;  // for float weights, forward
};

struct IntegerKernelTables {
  FixedPointKernels int16 = {};
  FixedPointKernels int8 = {};
  bool int8_requires_bounds = false;  // see int8_bounds.h
};

}  // namespace fastlstm
