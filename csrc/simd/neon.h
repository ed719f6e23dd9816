// NEON on AArch64. It has no dot16, because int16 multiplication is no faster than float32.
#pragma once

#include <arm_neon.h>

#include "simd/unmasked.h"

namespace fastlstm::FASTLSTM_ISA {

constexpr int kRegisterCount = 32;

inline FloatVec fma(FloatVec a, FloatVec b, FloatVec c) { return vfmaq_f32(c, a, b); }
inline DoubleVec fma(DoubleVec a, DoubleVec b, DoubleVec c) { return vfmaq_f64(c, a, b); }

#ifdef FASTLSTM_HAS_DOT8
constexpr bool kDot8IsSigned = true;
// With the intrinsic, compilers first broadcast a[0] to all lanes, which occupies the multiply
// pipes.
inline Int32Vec dot8(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(accumulators) : "w"(b), "w"(a[0]));
  return accumulators;
}
#endif

inline FloatVec sqrt(FloatVec x) { return vsqrtq_f32(x); }
inline DoubleVec sqrt(DoubleVec x) { return vsqrtq_f64(x); }

inline FloatVec min(FloatVec bound, FloatVec x) { return vminq_f32(bound, x); }
inline DoubleVec min(DoubleVec bound, DoubleVec x) { return vminq_f64(bound, x); }
inline FloatVec max(FloatVec bound, FloatVec x) { return vmaxq_f32(bound, x); }
inline DoubleVec max(DoubleVec bound, DoubleVec x) { return vmaxq_f64(bound, x); }

}  // namespace fastlstm::FASTLSTM_ISA
