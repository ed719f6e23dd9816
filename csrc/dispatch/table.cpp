// Compiled once per ISA. This file must have no dynamic initializers and no symbols in common with
// another object file: either could execute unsupported instructions on an older CPU.
#include "dispatch/table.h"

#include "cells/cell_program.h"
#include "gemm/dequantized.h"
#include "gemm/row_operations.h"
#include "gemm/unpacked.h"
#include "training/kernels.h"

namespace fastlstm::FASTLSTM_ISA {

template <class T>
constexpr KernelTable<T> kKernelTable = {
    .lanes = kLanes<T>,
    .panel_width = kPanelWidth<T>,
    .gemm = FloatingPoint<T>::kGemmKernels,
    .matmul_unpacked = matmul_unpacked<T>,
    .pack_rows = pack_rows<T>,
    .copy_rows = copy_or_add_rows<T, false>,
    .add_rows = copy_or_add_rows<T, true>,
    .sum_rows = sum_rows<T>,
    .add_squared_norms = add_squared_norms<T>,
    .activate = activate_values<T>,
    .compute_softmax_cross_entropy = compute_softmax_cross_entropy<T>,
    .apply_adam = apply_adam<T>};

extern constexpr FloatKernelTables kFloatKernelTables = {
    build_cell_program, kKernelTable<float>, kKernelTable<double>, Dequantized::kGemmKernels};

}  // namespace fastlstm::FASTLSTM_ISA
