// AVX2 with FMA.
#pragma once

#include <immintrin.h>

namespace fastlstm::FASTLSTM_ISA {

constexpr int kVectorBytes = 32;
constexpr int kRegisterCount = 16;
using FloatVec = float __attribute__((vector_size(kVectorBytes)));
using DoubleVec = double __attribute__((vector_size(kVectorBytes)));
using Int32Vec = int __attribute__((vector_size(kVectorBytes)));

inline FloatVec fma(FloatVec a, FloatVec b, FloatVec c) { return _mm256_fmadd_ps(a, b, c); }
inline DoubleVec fma(DoubleVec a, DoubleVec b, DoubleVec c) { return _mm256_fmadd_pd(a, b, c); }

#define FASTLSTM_HAS_DOT16
#ifdef FASTLSTM_HAS_DOT8
constexpr bool kDot8IsSigned = false;
inline Int32Vec dot16(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return Int32Vec(_mm256_dpwssd_avx_epi32(__m256i(accumulators), __m256i(a), __m256i(b)));
}
inline Int32Vec dot8(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return Int32Vec(_mm256_dpbusd_avx_epi32(__m256i(accumulators), __m256i(a), __m256i(b)));
}
#else
inline Int32Vec dot16(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return accumulators + Int32Vec(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#define FASTLSTM_HAS_NARROW_DOT8
// With an intrinsic for the addition, GCC reassociates the sums and spills the accumulators.
inline Int32Vec narrow_dot8(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  const __m256i products = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
  __asm__("vpaddw %2, %1, %0" : "=x"(accumulators) : "x"(accumulators), "x"(products));
  return accumulators;
}
#endif

inline FloatVec sqrt(FloatVec x) { return _mm256_sqrt_ps(x); }
inline DoubleVec sqrt(DoubleVec x) { return _mm256_sqrt_pd(x); }

inline FloatVec min(FloatVec bound, FloatVec x) { return _mm256_min_ps(bound, x); }
inline DoubleVec min(DoubleVec bound, DoubleVec x) { return _mm256_min_pd(bound, x); }
inline FloatVec max(FloatVec bound, FloatVec x) { return _mm256_max_ps(bound, x); }
inline DoubleVec max(DoubleVec bound, DoubleVec x) { return _mm256_max_pd(bound, x); }

inline __m256i make_prefix_mask(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline FloatVec load_partial(const float* source, int count) {
  return _mm256_maskload_ps(source, make_prefix_mask(count));
}
inline DoubleVec load_partial(const double* source, int count) {
  return _mm256_maskload_pd(source, make_prefix_mask(2 * count));
}
inline void store_partial(float* destination, FloatVec v, int count) {
  _mm256_maskstore_ps(destination, make_prefix_mask(count), v);
}
inline void store_partial(double* destination, DoubleVec v, int count) {
  _mm256_maskstore_pd(destination, make_prefix_mask(2 * count), v);
}

}  // namespace fastlstm::FASTLSTM_ISA
