// The baseline ISA of all CPUs except Arm. On x86-64 that is SSE2.
#pragma once

#include "simd/unmasked.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace fastlstm::generic {

constexpr int kRegisterCount = 16;

template <class V>
V fma(V a, V b, V c) {
  return a * b + c;
}

#ifdef __x86_64__
#define FASTLSTM_HAS_DOT16
inline Int32Vec dot16(Int32Vec a, Int32Vec b, Int32Vec accumulators) {
  return accumulators + Int32Vec(_mm_madd_epi16(__m128i(a), __m128i(b)));
}
#endif

template <class V>
V sqrt(V x) {
  for (unsigned lane = 0; lane < sizeof(V) / sizeof(x[0]); ++lane)
    x[lane] = __builtin_sqrt(x[lane]);
  return x;
}

template <class V>
V min(V bound, V x) {
  return bound < x ? bound : x;
}

template <class V>
V max(V bound, V x) {
  return bound > x ? bound : x;
}

}  // namespace fastlstm::generic
