// AVX-512 and VNNI emulated by SIMDe, so that a test build can run these ISAs on any x86 CPU.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Masked loads and stores, which SIMDe does not provide.
namespace fastlstm::FASTLSTM_ISA {

template <class V, class T>
V load_masked(unsigned mask, const T* source) {
  V v{};
  for (unsigned lane = 0; mask >> lane; ++lane) v[lane] = mask >> lane & 1 ? source[lane] : 0;
  return v;
}

template <class T, class V>
void store_masked(T* destination, unsigned mask, V v) {
  for (unsigned lane = 0; mask >> lane; ++lane) {
    if (mask >> lane & 1) destination[lane] = v[lane];
  }
}

}  // namespace fastlstm::FASTLSTM_ISA

// SIMDe's alias for _mm512_madd_epi16 has the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maskz_loadu_ps load_masked<FloatVec>
#define _mm512_maskz_loadu_pd load_masked<DoubleVec>
#define _mm512_mask_storeu_ps store_masked
#define _mm512_mask_storeu_pd store_masked
