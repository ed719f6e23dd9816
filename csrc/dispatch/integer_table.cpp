// Compiled once per ISA, with the same restrictions as table.cpp.
#include "dispatch/table.h"
#include "simd/vector.h"

#if defined(FASTLSTM_HAS_DOT16) || defined(FASTLSTM_HAS_DOT8)
#include "gemm/residual.h"
#define FASTLSTM_FORMAT_KERNELS(Math) \
  {&FixedPointPacking<Math>::kGemmKernels, &WithResiduals<Math>::kGemmKernels}
#endif
#ifdef FASTLSTM_HAS_DOT16
#include "gemm/int16.h"
#endif
#ifdef FASTLSTM_HAS_DOT8
#include "gemm/int8.h"
#elif defined(FASTLSTM_HAS_NARROW_DOT8)
#include "gemm/bounded_int8.h"
#endif

namespace fastlstm::FASTLSTM_ISA {

extern constexpr IntegerKernelTables kIntegerKernelTables = {
#ifdef FASTLSTM_HAS_DOT16
    .int16 = FASTLSTM_FORMAT_KERNELS(Int16),
#endif
#ifdef FASTLSTM_HAS_DOT8
    .int8 = FASTLSTM_FORMAT_KERNELS(Int8),
#elif defined(FASTLSTM_HAS_NARROW_DOT8)
    .int8 = FASTLSTM_FORMAT_KERNELS(BoundedInt8),
    .int8_requires_bounds = true,
#endif
};

}  // namespace fastlstm::FASTLSTM_ISA
