// Layer normalization: result = gain * standardized + addend.
//
// Each operand is a single-gate view that spans all the values that are normalized together.
#pragma once

#include "pointwise/loop.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Operand = BufferView>
struct Normalize {
  Operand source, gain, addend, result;
  Operand standardized, inverse_stddev;  // saved on the tape; inverse_stddev is a scalar

  static constexpr double kEpsilon = 1e-5;
  // Each pass covers this many tokens, so that their dependency chains overlap.
  static constexpr Index kTokensPerPass = 8;

  // means[n] = the mean of get_value(operands, n) over the hidden units of token tokens.begin + n.
  template <class T>
  static void compute_means(auto& loop, Range tokens, T* means, auto get_value) {
    const T inverse_count = 1 / T(loop.units.end);
    for (Index n = 0; n < size(tokens); ++n) {
      Vec<T> even_sum{};
      Vec<T> odd_sum{};
      loop.for_each_vector(
          {tokens.begin + n, tokens.begin + n + 1}, [&](const Normalize& operands) {
            const Vec<T> sum = odd_sum + loop.zero_padding_lanes(get_value(operands, n));
            odd_sum = even_sum;
            even_sum = sum;
          });
      means[n] = sum_lanes(even_sum + odd_sum) * inverse_count;
    }
  }

  static Operand get_inverse_stddev(auto& loop, Index token) {
    loop.seek_token(token);
    loop.vector_index = 0;
    return loop.vector_views().inverse_stddev;
  }

  static void forward(auto& loop, Range tokens) {
    using T = typename Operand::Real;
    T means[kTokensPerPass];
    T scales[kTokensPerPass];
    compute_means(loop, tokens, means,
                  [&](const Normalize& operands, Index) { return operands.source.load(); });
    compute_means(loop, tokens, scales, [&](const Normalize& operands, Index n) {
      const auto deviation = operands.source.load() - means[n];
      return deviation * deviation;
    });
    for (Index n = 0; n < size(tokens); ++n) {
      scales[n] = T(1 / __builtin_sqrt(scales[n] + kEpsilon));
      if (const Operand saved = get_inverse_stddev(loop, tokens.begin + n))
        *saved.values = scales[n];
    }
    loop.for_each_vector(tokens, [&](const Normalize& operands) {
      const Index n = loop.token - tokens.begin;
      const auto normalized = (operands.source.load() - means[n]) * scales[n];
      auto scaled = normalized * operands.gain.load();
      if (operands.addend) scaled += operands.addend.load();
      operands.result.store(scaled);
      if (operands.standardized) operands.standardized.store(normalized);
    });
  }

  auto compute_standardized_gradient() const { return result.gradient() * gain.load(); }

  static void backward(auto& loop, Range tokens) {
    using T = typename Operand::Real;
    T means[kTokensPerPass];
    T covariances[kTokensPerPass];  // of the gradient with the standardized values
    T scales[kTokensPerPass];
    compute_means(loop, tokens, means, [&](const Normalize& operands, Index) {
      return operands.compute_standardized_gradient();
    });
    compute_means(loop, tokens, covariances, [&](const Normalize& operands, Index) {
      return operands.compute_standardized_gradient() * operands.standardized.load();
    });
    for (Index n = 0; n < size(tokens); ++n) {
      scales[n] = *get_inverse_stddev(loop, tokens.begin + n).values;
    }
    loop.for_each_vector(tokens, [&](const Normalize& operands) {
      const Index n = loop.token - tokens.begin;
      const auto normalized = operands.standardized.load();
      const auto d_centered =
          operands.compute_standardized_gradient() - means[n] - normalized * covariances[n];
      const auto d_result = operands.result.consume_gradient();
      operands.source.add_gradient(d_centered * scales[n]);
      operands.gain.add_gradient(d_result * normalized);
      if (operands.addend) operands.addend.add_gradient(d_result);
    });
  }

  static void for_each_pass(auto& loop, auto body) {
    loop.select_all_units();
    const Range all_tokens = loop.arguments.tokens;
    for (Index token = all_tokens.begin; token < all_tokens.end; token += kTokensPerPass) {
      body(Range{token, min_index(token + kTokensPerPass, all_tokens.end)});
    }
  }

  static void forward(auto& loop) {
    for_each_pass(loop, [&](Range tokens) { forward(loop, tokens); });
  }
  static void backward(auto& loop) {
    for_each_pass(loop, [&](Range tokens) { backward(loop, tokens); });
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
