// The linear layer y = x W^T + b, on the engine's GEMMs and threads. All arrays are contiguous.
#pragma once

#include "dispatch/table.h"
#include "runtime/context.h"

namespace fastlstm {

template <class T>
struct Linear {
  const KernelTable<T>& kernels;
  Index input_size;
  Index output_size;
  const T* weight;  // (output_size, input_size)
  const T* bias;    // may be null

  // Packs `weight` as the rhs of the GEMM of `pass`, into `memory`.
  PackedMatrix<T> pack(Context::Impl& context, Pass pass, Arena& memory) const;

  void forward(Context::Impl& context, PackedMatrix<T> packed, Index row_count, const T* x,
               T* y) const;
  void compute_input_gradient(Context::Impl& context, PackedMatrix<T> packed, Index row_count,
                              const T* d_y, T* d_x) const;
  // d_bias may be null.
  void compute_parameter_gradients(Context::Impl& context, Index row_count, const T* x,
                                   const T* d_y, T* d_weight, T* d_bias) const;
};

}  // namespace fastlstm
