// SIMD vectors for the ISA that this translation unit is compiled for.
//
// The ISA header defines kVectorBytes, kRegisterCount, fma, sqrt, load_partial and store_partial
// (which access only the first `count` lanes), and min and max (which return their second operand
// if it is NaN).
//
// With FASTLSTM_HAS_DOT16 it defines dot16(a, b, accumulators), which adds the dot product of two
// int16 pairs to each 32-bit lane. With FASTLSTM_HAS_DOT8 it defines dot8, the same for four bytes.
// There, the bytes of b are signed, those of a are signed if kDot8IsSigned, and all lanes of a must
// be equal. With FASTLSTM_HAS_NARROW_DOT8 it defines narrow_dot8 instead, which adds the saturated
// dot product of two unsigned bytes of a and two signed bytes of b to each 16-bit lane, modulo
// 2^16.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include FASTLSTM_ISA_HEADER
#include "range.h"

#define FASTLSTM_INLINE inline __attribute__((always_inline))
#define FASTLSTM_UNROLL _Pragma("GCC unroll 16")
#define FASTLSTM_NO_UNROLL _Pragma("GCC unroll 1")

namespace fastlstm::FASTLSTM_ISA {

template <class T, int Lanes>
struct VectorTraits {
  typedef T Aligned __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(alignof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorTraits<T, Lanes>::Aligned;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

// The result of comparing two vectors: signed integers of the same width.
template <class V>
using Mask = decltype(std::declval<V>() < std::declval<V>());

template <class T>
FASTLSTM_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorTraits<T, kLanes<T>>::Unaligned*>(source);
}

template <class T>
FASTLSTM_INLINE void store(T* destination, Vec<T> v) {
  *reinterpret_cast<typename VectorTraits<T, kLanes<T>>::Unaligned*>(destination) = v;
}

// Loads min(count, kLanes<T>) elements.
template <class T>
FASTLSTM_INLINE Vec<T> load_up_to(const T* source, Index count) {
  return count >= kLanes<T> ? load(source) : load_partial(source, int(count));
}

template <class T>
FASTLSTM_INLINE void store_up_to(T* destination, Vec<T> v, Index count) {
  if (count >= kLanes<T>) return store(destination, v);
  store_partial(destination, v, int(count));
}

template <class V>
FASTLSTM_INLINE V splat(Element<V> value) {
  // Subtracting zero is exact for every value, so the compiler leaves only the broadcast.
  return value - V{};
}

template <class V, int... Lane>
FASTLSTM_INLINE V make_lane_indices(std::integer_sequence<int, Lane...>) {
  return V{Element<V>(Lane)...};
}

template <class V>
FASTLSTM_INLINE V make_lane_indices() {
  return make_lane_indices<V>(std::make_integer_sequence<int, sizeof(V) / sizeof(Element<V>)>{});
}

template <class V>
FASTLSTM_INLINE V clamp(V x, Element<V> min_value, Element<V> max_value) {
  return min(splat<V>(max_value), max(splat<V>(min_value), x));
}

// Lane i of the result is lane Pattern::get_source_lane(i, n) of the concatenation of a and b,
// which have n lanes each.
template <class Pattern, class V, int... Lane>
FASTLSTM_INLINE V shuffle(V a, V b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::get_source_lane(Lane, sizeof...(Lane))...);
#else
  return __builtin_shuffle(a, b, Mask<V>{Pattern::get_source_lane(Lane, sizeof...(Lane))...});
#endif
}

template <int Distance>
struct ButterflyPattern {
  static constexpr int get_source_lane(int lane, int) { return lane ^ Distance; }
};

// Exchanges each lane with the one at index lane ^ Distance.
template <int Distance, class V>
FASTLSTM_INLINE V swap_lanes(V v) {
  return shuffle<ButterflyPattern<Distance>>(v, v,
                                             std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

template <class V, class Combine, int Distance = kLanes<Element<V>> / 2>
FASTLSTM_INLINE Element<V> reduce_lanes(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return reduce_lanes<V, Combine, Distance / 2>(combine(v, swap_lanes<Distance>(v)), combine);
  }
}

template <class V>
FASTLSTM_INLINE Element<V> sum_lanes(V v) {
  return reduce_lanes(v, [](V a, V b) { return a + b; });
}

// Within each Span lanes, interleaves the lower (Half = 0) or upper halves of a and b, in groups of
// GroupSize lanes.
template <int Half, int GroupSize, int Span>
struct InterleavePattern {
  static constexpr int get_source_lane(int lane, int n) {
    const int group = lane % Span / GroupSize;
    return lane / Span * Span + Half * Span / 2 + group / 2 * GroupSize + lane % GroupSize +
           group % 2 * n;
  }
};

// Selects the even (Half = 0) or odd groups of GroupSize lanes of a, then those of b.
template <int Half, int GroupSize>
struct DeinterleavePattern {
  static constexpr int get_source_lane(int lane, int) {
    return (lane / GroupSize * 2 + Half) * GroupSize + lane % GroupSize;
  }
};

// Each pass uses a cheap immediate shuffle: first within 128-bit lanes, then of whole 128-bit
// lanes.
template <class V, int N>
FASTLSTM_INLINE void transpose(V (&block)[N]) {
  constexpr int kLanesPer128Bits = 16 / sizeof(Element<V>);
  constexpr auto lanes = std::make_integer_sequence<int, N>{};
  V shuffled[N];
  FASTLSTM_UNROLL
  for (int stride = 1; stride < kLanesPer128Bits; stride *= 2) {
    FASTLSTM_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const int source = i / (kLanesPer128Bits / 2) * kLanesPer128Bits + i % (kLanesPer128Bits / 2);
      shuffled[2 * i] = shuffle<InterleavePattern<0, 1, kLanesPer128Bits>>(
          block[source], block[source + kLanesPer128Bits / 2], lanes);
      shuffled[2 * i + 1] = shuffle<InterleavePattern<1, 1, kLanesPer128Bits>>(
          block[source], block[source + kLanesPer128Bits / 2], lanes);
    }
    FASTLSTM_UNROLL
    for (int i = 0; i < N; ++i) block[i] = shuffled[i];
  }
  FASTLSTM_UNROLL
  for (int stride = kLanesPer128Bits; stride < N; stride *= 2) {
    FASTLSTM_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const int source = i / kLanesPer128Bits * 2 * kLanesPer128Bits + i % kLanesPer128Bits;
      shuffled[i] = shuffle<DeinterleavePattern<0, kLanesPer128Bits>>(
          block[source], block[source + kLanesPer128Bits], lanes);
      shuffled[i + N / 2] = shuffle<DeinterleavePattern<1, kLanesPer128Bits>>(
          block[source], block[source + kLanesPer128Bits], lanes);
    }
    FASTLSTM_UNROLL
    for (int i = 0; i < N; ++i) block[i] = shuffled[i];
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
