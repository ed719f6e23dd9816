// The bounds that let prequantized int8 weights run on a CPU without VNNI.
#pragma once

#include <algorithm>
#include <cmath>

#include "gemm/precision.h"

namespace fastlstm {

// Returns the smallest scale with which a row of weights meets the bounds, if quantization changes
// each value by up to `rounding_error`. For integers and an error of 0, they are met if it is at
// most 1.
template <class Value>
double compute_min_int8_scale(const Value* row, Index size, double rounding_error) {
  constexpr Index kValuesPerWord = 4;
  constexpr Index kBlockElements = kKBlockSize * kValuesPerWord;
  // A row that was quantized without bounds contains 127. Excluding that value keeps each such
  // matrix on the kernels for unbounded weights, so that its results are reproducible.
  constexpr double kMaxMagnitude = get_max_quantized_value(8) - 1;
  const double max_pair_sum = kMaxInt8PairSum - 2 * rounding_error;
  const double max_norm = kMaxInt8GroupNorm - std::sqrt(2. * kInt8GroupWords) * rounding_error;
  double scale = 0;
  for (Index k_begin = 0; k_begin < size; k_begin += kBlockElements) {
    const Index word_count = ceil_div(min_index(kBlockElements, size - k_begin), kValuesPerWord);
    const auto get_value = [&](Index word, Index part_index) {
      const Index k = k_begin + get_element_index(word, part_index, word_count);
      return k < size ? double(row[k]) : 0;
    };
    for (Index first_word = 0; first_word < word_count; first_word += kInt8GroupWords) {
      for (Index part_index = 0; part_index < kValuesPerWord; part_index += 2) {
        double sum_of_squares = 0;
        for (Index word = first_word; word < min_index(first_word + kInt8GroupWords, word_count);
             ++word) {
          const double a = get_value(word, part_index);
          const double b = get_value(word, part_index + 1);
          sum_of_squares += a * a + b * b;
          scale = std::max({scale, std::max(std::abs(a), std::abs(b)) / kMaxMagnitude,
                            std::abs(a + b) / max_pair_sum});
        }
        scale = std::max(scale, std::sqrt(sum_of_squares) / max_norm);
      }
    }
  }
  return scale;
}

}  // namespace fastlstm
