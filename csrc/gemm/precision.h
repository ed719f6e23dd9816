// Which GEMMs are quantized, and the error bounds of quantization.
//
// A multiply-add costs about a third as much in int16, but each value must be quantized first, and
// each row and tile has a fixed overhead. The thresholds are the break-even points plus a margin.
#pragma once

#include "gemm/gemm.h"
#include "range.h"

namespace fastlstm {

// Depends only on k and n, not on m, so the output is bitwise identical for any batch size.
constexpr bool should_quantize(Index k, Index n) { return k >= 32 && n >= 32 && k * n >= 8192; }

// Without VNNI, a multiply-add saves less, in proportion to the vector width, while quantizing the
// k + n values of a token costs about the same.
constexpr bool should_use_bounded_int8(Index k, Index n, Index lanes) {
  return 2 * k * n >= 5 * lanes * (k + n);
}

// The token count that amortizes quantizing the weights, or both operands of the weight gradient.
constexpr Index kMinTokensToQuantize = 48;

// The max magnitude of a smoothed weight or input feature. int16 uses 15 bits, so that the Winograd
// microkernel can add two values without overflow.
static constexpr int get_max_quantized_value(int bits) { return bits == 8 ? 127 : (1 << 14) - 1; }

// The k-block element stored in part `part_index` of `word`. This order lets shifts pack whole
// vectors.
static constexpr Index get_element_index(Index word, Index part_index, Index word_count) {
  return part_index * word_count + word;
}

// An int32 accumulator sums this many int16 products.
constexpr Index kInt16BlockSize = 2 * kKBlockSize;

// By the Cauchy-Schwarz inequality, the accumulator cannot overflow if the k-blocks of both
// operands have at most this L2 norm.
constexpr int kMaxInt16BlockNorm = 46340;

// Without VNNI, a 16-bit accumulator sums parts 0 and 1, or 2 and 3, of this many int8 words.
constexpr int kInt8GroupWords = 8;

// That accumulator cannot overflow if its 16 values have at most this L2 norm in both operands.
constexpr int kMaxInt8GroupNorm = 181;

// The dot product of two weights with two unsigned bytes cannot saturate if the sum of the weights
// has at most this magnitude: 255 * 128 < 2^15.
constexpr int kMaxInt8PairSum = 128;

// The documented error bound for weights quantized to `bits`, relative to the RMS of the outputs.
constexpr double get_max_relative_error(int bits) { return bits == 8 ? 5e-2 : 1e-3; }

// The RMS error that quantizing lhs may add to the pre-activations.
constexpr float get_quantization_tolerance(int bits) {
  return float(get_max_relative_error(bits)) / 4;
}

// The tolerance for float weights: both operands together, in the worst gate. Without outliers
// int16 is more precise than TF32, so its bound only has to detect the rows that have one. int8 is
// stricter for the first layer's input, whose features may have offsets that the bias cancels.
constexpr float get_training_tolerance(int bits, bool reads_input) {
  return bits == 16 ? 7e-4f : reads_input ? 2.5e-2f : 1e-1f;
}

}  // namespace fastlstm
