// The parameters of the training kernels. Plain data, shared by all ISAs.
#pragma once

#include <cstdint>

#include "range.h"

namespace fastlstm {

// Per row, the loss weight * -log softmax(logits)[target] and its gradient. A target outside [0,
// class_count) is ignored.
template <class T>
struct CrossEntropyParams {
  Index class_count;
  const T* logits;
  const std::int64_t* targets;
  const T* weights;
  T* losses;
  T* gradients;
};

// Updates both moments with `gradient`, then computes
//   result = decay_factor * parameter - learning_rate * first_moment / denominator
//   denominator = sqrt(second_moment) + epsilon
template <class T>
struct AdamParams {
  const T* parameter;
  const T* gradient;
  T* first_moment;
  T* second_moment;
  T* result;
  T beta1, one_minus_beta1;  // passed separately, so that 1 - beta is rounded only once
  T beta2, one_minus_beta2;
  T learning_rate;
  T epsilon;
  T decay_factor;
};

}  // namespace fastlstm
