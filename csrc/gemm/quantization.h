// Quantizes floats to integers, packed two or four to a 32-bit word.
#pragma once

#include "gemm/microkernel.h"
#include "gemm/precision.h"

namespace fastlstm::FASTLSTM_ISA {

using Word = std::int32_t;
using Uint32Vec = Vec<std::uint32_t>;

// value = offset + scale * integer
struct QuantizationParams {
  float scale;
  float offset;
};

// The inverse of a smaller scale would be infinite.
constexpr float kMinScale = 1e-37f;
// Adding this rounds to the nearest integer, and leaves that integer in the low mantissa bits.
constexpr float kMagicBias = 3 << 22;

// Moves the integer in the low bits of `biased` to part `part_index` of each word.
template <int ValuesPerWord>
FASTLSTM_INLINE Uint32Vec shift_into_word(FloatVec biased, int part_index) {
  constexpr int kBits = 32 / ValuesPerWord;
  const Uint32Vec bits =
      part_index + 1 == ValuesPerWord ? Uint32Vec(biased) : Uint32Vec(biased) & ((1u << kBits) - 1);
  return bits << part_index * kBits;
}

FASTLSTM_INLINE FloatVec clear_sign_bit(FloatVec v) { return FloatVec(Uint32Vec(v) & 0x7fffffff); }

FASTLSTM_INLINE float max_lanes(FloatVec v) {
  return reduce_lanes(v, [](FloatVec a, FloatVec b) { return max(a, b); });
}

// Returns the max of `absmax` and |v|. Unlike `max`, it never replaces a NaN.
FASTLSTM_INLINE FloatVec update_absmax(FloatVec absmax, FloatVec v) {
  const auto magnitude = Int32Vec(clear_sign_bit(v));
  return FloatVec(Int32Vec(absmax) > magnitude ? Int32Vec(absmax) : magnitude);
}

FASTLSTM_INLINE float reduce_absmax(FloatVec absmax) {
  return reduce_lanes(absmax, [](FloatVec a, FloatVec b) { return update_absmax(a, b); });
}

struct RowView {
  const float* values;
  Index count;

  FASTLSTM_INLINE FloatVec load_full(Index k) const { return load(values + k); }
  FASTLSTM_INLINE FloatVec load_padded(Index k) const { return load_up_to(values + k, count - k); }
};

// `count` elements of a row, each multiplied by its smoothing scale. load_padded pads with zeros.
struct SmoothedRowView {
  const float* values;
  const float* smoothing_scales;
  Index count;

  FASTLSTM_INLINE FloatVec load_full(Index k) const {
    return load(values + k) * load(smoothing_scales + k);
  }
  FASTLSTM_INLINE FloatVec load_padded(Index k) const {
    if (k + kLanes<float> <= count) return load_full(k);
    k = min_index(k, count);
    return load_partial(values + k, int(count - k)) *
           load_partial(smoothing_scales + k, int(count - k));
  }
};

template <class Row, class Body>
FASTLSTM_INLINE void for_each_vector(const Row& row, Body body) {
  Index k = 0;
  for (; k + kLanes<float> <= row.count; k += kLanes<float>) body(row.load_full(k));
  if (k < row.count) body(row.load_padded(k));
}

// Returns true if squaring values up to `absmax` may underflow or overflow. Gradients are often
// that small.
template <class Absmax>
FASTLSTM_INLINE auto is_square_out_of_range(Absmax absmax) {
  return ((absmax < 1e-12f) & (absmax > 0)) | (absmax > 1e15f);
}

struct AbsmaxAndNorm {
  float absmax;
  float norm;  // NaN if a value is not finite
};

// Returns the absmax, and the L2 norm times `factor`. `factor` is below 1, which prevents overflow.
template <class Row>
FASTLSTM_INLINE AbsmaxAndNorm compute_absmax_and_norm(const Row& row, float factor) {
  FloatVec lane_absmax{};
  FloatVec sum_of_squares{};
  for_each_vector(row, [&](FloatVec v) {
    lane_absmax = max(lane_absmax, clear_sign_bit(v));
    sum_of_squares = fma(v, v, sum_of_squares);
  });
  const float absmax = max_lanes(lane_absmax);
  if (!is_square_out_of_range(absmax))
    return {absmax, __builtin_sqrtf(sum_lanes(sum_of_squares)) * factor};
  const float inverse = 4 / absmax;  // near FLT_MAX, 1 / absmax would be flushed to zero
  sum_of_squares = FloatVec{};
  for_each_vector(
      row, [&](FloatVec v) { sum_of_squares = fma(v * inverse, v * inverse, sum_of_squares); });
  return {absmax, __builtin_sqrtf(sum_lanes(sum_of_squares)) * (factor / 4) * absmax};
}

// How the integers of an operand are stored.
enum class Encoding {
  kSigned,
  kExcess128,  // symmetric, and stored plus 128
  kOffset,     // relative to QuantizationParams::offset
};

// Returns kMagicBias plus the stored integer of each lane.
template <Encoding IntegerEncoding>
FASTLSTM_INLINE FloatVec quantize_with_bias(FloatVec v, FloatVec inverse_scale, FloatVec offset) {
  if (IntegerEncoding == Encoding::kOffset)
    return fma(v, inverse_scale, -offset * inverse_scale) + kMagicBias;
  constexpr float kExcess = IntegerEncoding == Encoding::kExcess128 ? 128 : 0;
  return fma(v, inverse_scale, splat<FloatVec>(kMagicBias + kExcess));
}

// Calls body(word, parts) for each vector of words. parts[i] has the values of part i.
template <int ValuesPerWord, class Row, class Body>
FASTLSTM_INLINE void for_each_word_vector(const Row& row, Body body) {
  const Index word_count = ceil_div(row.count, ValuesPerWord);
  const auto visit_words = [&](Index word, auto load_values) __attribute__((always_inline)) {
    FloatVec parts[ValuesPerWord];
    FASTLSTM_UNROLL
    for (int part_index = 0; part_index < ValuesPerWord; ++part_index)
      parts[part_index] = load_values(get_element_index(word, part_index, word_count));
    body(word, parts);
  };
  Index word = 0;
  for (; get_element_index(word, ValuesPerWord - 1, word_count) + kLanes<float> <= row.count;
       word += kLanes<float>) {
    visit_words(word, [&](Index index) { return row.load_full(index); });
  }
  for (; word < word_count; word += kLanes<float>) {
    // The lanes past word_count would repeat values of the next part.
    const auto is_valid = make_lane_indices<Int32Vec>() < Word(word_count - word);
    visit_words(word,
                [&](Index index) { return FloatVec(Int32Vec(row.load_padded(index)) & is_valid); });
  }
}

template <Encoding IntegerEncoding, int ValuesPerWord>
FASTLSTM_INLINE Int32Vec quantize_words(const FloatVec (&parts)[ValuesPerWord],
                                        FloatVec inverse_scale, FloatVec offset) {
  Uint32Vec words{};
  FASTLSTM_UNROLL
  for (int part_index = 0; part_index < ValuesPerWord; ++part_index) {
    words |= shift_into_word<ValuesPerWord>(
        quantize_with_bias<IntegerEncoding>(parts[part_index], inverse_scale, offset), part_index);
  }
  return Int32Vec(words);
}

// Stores whole vectors, so `words` needs one vector of padding.
template <int ValuesPerWord, Encoding IntegerEncoding, class Row>
FASTLSTM_INLINE void quantize_row(const Row& row, QuantizationParams quantization, Word* words) {
  const FloatVec inverse_scale = splat<FloatVec>(1 / quantization.scale);
  const FloatVec offset = splat<FloatVec>(quantization.offset);
  for_each_word_vector<ValuesPerWord>(
      row, [&](Index word, const auto& parts) __attribute__((always_inline)) {
        store(words + word, quantize_words<IntegerEncoding>(parts, inverse_scale, offset));
      });
}

// The quantization residual of a row: each value minus its dequantized value.
template <Encoding IntegerEncoding>
struct ResidualRowView {
  SmoothedRowView row;
  QuantizationParams quantization;
  Index count = row.count;

  FASTLSTM_INLINE FloatVec load_full(Index k) const { return compute_residual(row.load_full(k)); }
  FASTLSTM_INLINE FloatVec load_padded(Index k) const {
    return compute_residual(row.load_padded(k));
  }

  FASTLSTM_INLINE FloatVec compute_residual(FloatVec v) const {
    constexpr bool kHasOffset = IntegerEncoding == Encoding::kOffset;
    const FloatVec integers =
        quantize_with_bias<kHasOffset ? Encoding::kOffset : Encoding::kSigned>(
            v, splat<FloatVec>(1 / quantization.scale), splat<FloatVec>(quantization.offset)) -
        kMagicBias;
    return fma(integers, splat<FloatVec>(-quantization.scale),
               kHasOffset ? v - quantization.offset : v);
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
