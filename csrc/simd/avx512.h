// AVX-512 F, DQ, BW and VL.
#pragma once

#ifdef FASTLSTM_EMULATE
#include "simd/emulated.h"
#else
// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace fastlstm::FASTLSTM_ISA {

constexpr int kVectorBytes = 64;
constexpr int kRegisterCount = 32;
using FloatVec = float __attribute__((vector_size(kVectorBytes)));
using DoubleVec = double __attribute__((vector_size(kVectorBytes)));
using Int32Vec = int __attribute__((vector_size(kVectorBytes)));

inline FloatVec fma(FloatVec a, FloatVec b, FloatVec c) { return _mm512_fmadd_ps(a, b, c); }
inline DoubleVec fma(DoubleVec a, DoubleVec b, DoubleVec c) { return _mm512_fmadd_pd(a, b, c); }

#define FASTLSTM_HAS_DOT16
#ifdef FASTLSTM_HAS_DOT8
constexpr bool kDot8IsSigned = false;
inline Int32Vec dot16(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return Int32Vec(_mm512_dpwssd_epi32(__m512i(accumulators), __m512i(a), __m512i(b)));
}
inline Int32Vec dot8(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return Int32Vec(_mm512_dpbusd_epi32(__m512i(accumulators), __m512i(a), __m512i(b)));
}
#else
inline Int32Vec dot16(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return accumulators + Int32Vec(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#define FASTLSTM_HAS_NARROW_DOT8
// With an intrinsic for the addition, GCC reassociates the sums and spills the accumulators.
inline Int32Vec narrow_dot8(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  const __m512i products = _mm512_maddubs_epi16(__m512i(a), __m512i(b));
#ifdef FASTLSTM_EMULATE
  return Int32Vec(_mm512_add_epi16(__m512i(accumulators), products));
#else
  __asm__("vpaddw %2, %1, %0" : "=v"(accumulators) : "v"(accumulators), "v"(products));
  return accumulators;
#endif
}
#endif

inline FloatVec sqrt(FloatVec x) { return _mm512_sqrt_ps(x); }
inline DoubleVec sqrt(DoubleVec x) { return _mm512_sqrt_pd(x); }

inline FloatVec min(FloatVec bound, FloatVec x) { return _mm512_min_ps(bound, x); }
inline DoubleVec min(DoubleVec bound, DoubleVec x) { return _mm512_min_pd(bound, x); }
inline FloatVec max(FloatVec bound, FloatVec x) { return _mm512_max_ps(bound, x); }
inline DoubleVec max(DoubleVec bound, DoubleVec x) { return _mm512_max_pd(bound, x); }

inline unsigned make_prefix_mask(int count) { return (1u << count) - 1; }

inline FloatVec load_partial(const float* source, int count) {
  return _mm512_maskz_loadu_ps(make_prefix_mask(count), source);
}
inline DoubleVec load_partial(const double* source, int count) {
  return _mm512_maskz_loadu_pd(make_prefix_mask(count), source);
}
inline void store_partial(float* destination, FloatVec v, int count) {
  _mm512_mask_storeu_ps(destination, make_prefix_mask(count), v);
}
inline void store_partial(double* destination, DoubleVec v, int count) {
  _mm512_mask_storeu_pd(destination, make_prefix_mask(count), v);
}

}  // namespace fastlstm::FASTLSTM_ISA
