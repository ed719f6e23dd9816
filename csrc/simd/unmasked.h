// Vectors of 16 bytes, for instruction sets that have no masked loads and stores.
#pragma once

namespace fastlstm::FASTLSTM_ISA {

constexpr int kVectorBytes = 16;
using FloatVec = float __attribute__((vector_size(kVectorBytes)));
using DoubleVec = double __attribute__((vector_size(kVectorBytes)));
using Int32Vec = int __attribute__((vector_size(kVectorBytes)));

// Unrolled so that each lane index is a constant, which keeps the vector in a register.
template <class V, class T>
V load_lanes(const T* source, int count) {
  V v{};
#pragma GCC unroll 4
  for (int lane = 0; lane < int(sizeof(V) / sizeof(T)); ++lane) {
    if (lane < count) v[lane] = source[lane];
  }
  return v;
}

inline FloatVec load_partial(const float* source, int count) {
  return load_lanes<FloatVec>(source, count);
}
inline DoubleVec load_partial(const double* source, int count) {
  return load_lanes<DoubleVec>(source, count);
}

template <class V, class T>
void store_partial(T* destination, V v, int count) {
#pragma GCC unroll 4
  for (int lane = 0; lane < int(sizeof(V) / sizeof(T)); ++lane) {
    if (lane < count) destination[lane] = v[lane];
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
