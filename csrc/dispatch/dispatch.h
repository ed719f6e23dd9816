// Selects the kernels of an ISA that this CPU supports.
#pragma once

#include <type_traits>

#include "dispatch/table.h"

namespace fastlstm {

struct IsaKernels {
  const char* isa;
  const FloatKernelTables& float_table;
  const IntegerKernelTables& integer_table;

  // Returns the fastest supported precision that has at least the bits of `precision`.
  Precision get_supported_precision(Precision precision) const {
    if (precision == Precision::kInt8 && integer_table.int8.gemm) return precision;
    return precision != Precision::kFull && integer_table.int16.gemm ? Precision::kInt16
                                                                     : Precision::kFull;
  }

  // `precision` must be supported, and not kFull.
  const FixedPointKernels& get_fixed_point_kernels(Precision precision) const {
    return precision == Precision::kInt8 ? integer_table.int8 : integer_table.int16;
  }

  template <class T>
  const KernelTable<T>& get_kernels() const {
    if constexpr (std::is_same_v<T, float>) {
      return float_table.float32;
    } else {
      return float_table.float64;
    }
  }
};

// An empty `isa` selects the fastest. Throws std::invalid_argument if this CPU does not support
// `isa`.
const IsaKernels& find_isa_kernels(const std::string& isa);

}  // namespace fastlstm
