// Fused loss, optimizer and activation kernels, each of which would take several passes in NumPy.
#pragma once

#include "simd/activation.h"
#include "training/arguments.h"

namespace fastlstm::FASTLSTM_ISA {

template <class T>
void compute_softmax_cross_entropy(const CrossEntropyParams<T>& params, Range rows) {
  using V = Vec<T>;
  const Index class_count = params.class_count;
  const V negative_infinity = splat<V>(-T(__builtin_inf()));
  for (Index row = rows.begin; row < rows.end; ++row) {
    const T* logits = params.logits + row * class_count;
    T* gradient = params.gradients + row * class_count;
    const Index target = params.targets[row];
    const T weight = params.weights[row];
    if (target < 0 || target >= class_count || weight == 0) {
      for (Index j = 0; j < class_count; j += kLanes<T>)
        store_up_to(gradient + j, V{}, class_count - j);
      params.losses[row] = 0;
      continue;
    }
    const auto load_logits = [&](Index j) {
      const auto valid_lanes = Element<Mask<V>>(min_index(class_count - j, kLanes<T>));
      return make_lane_indices<Mask<V>>() < valid_lanes ? load_up_to(logits + j, class_count - j)
                                                        : negative_infinity;
    };
    V lane_max = negative_infinity;
    for (Index j = 0; j < class_count; j += kLanes<T>) lane_max = max(lane_max, load_logits(j));
    const T max_logit = reduce_lanes(lane_max, [](V a, V b) { return max(a, b); });
    V sum{};
    for (Index j = 0; j < class_count; j += kLanes<T>) {
      const V exponential = compute_sigmoid_fraction(max_logit - load_logits(j)).exp_negative_x;
      sum += exponential;
      store_up_to(gradient + j, exponential, class_count - j);
    }
    const T total = sum_lanes(sum);
    for (Index j = 0; j < class_count; j += kLanes<T>) {
      store_up_to(gradient + j, load_up_to(gradient + j, class_count - j) * (weight / total),
                  class_count - j);
    }
    gradient[target] -= weight;
    params.losses[row] = weight * T(__builtin_log(total) + (max_logit - logits[target]));
  }
}

template <class T>
void apply_adam(const AdamParams<T>& params, Range elements) {
  const AdamParams<T> local_params = params;
  for (Index j = elements.begin; j < elements.end; j += kLanes<T>) {
    const Index remaining = elements.end - j;
    const auto gradient = load_up_to(local_params.gradient + j, remaining);
    const auto first_moment =
        local_params.beta1 * load_up_to(local_params.first_moment + j, remaining) +
        local_params.one_minus_beta1 * gradient;
    const auto second_moment =
        local_params.beta2 * load_up_to(local_params.second_moment + j, remaining) +
        local_params.one_minus_beta2 * gradient * gradient;
    const auto update =
        local_params.learning_rate * first_moment / (sqrt(second_moment) + local_params.epsilon);
    store_up_to(local_params.first_moment + j, first_moment, remaining);
    store_up_to(local_params.second_moment + j, second_moment, remaining);
    store_up_to(
        local_params.result + j,
        local_params.decay_factor * load_up_to(local_params.parameter + j, remaining) - update,
        remaining);
  }
}

// Applies `activation` to a contiguous array. `derivatives` may be null.
template <class T>
void activate_values(const Activation& activation, const T* x, T* y, T* derivatives,
                     Range elements) {
  const auto alpha = splat<Vec<T>>(T(activation.alpha));
  const auto beta = splat<Vec<T>>(T(activation.beta));
  for (Index j = elements.begin; j < elements.end; j += kLanes<T>) {
    const Index remaining = elements.end - j;
    const auto [value, derivative] =
        activate(activation.kind, load_up_to(x + j, remaining), alpha, beta);
    store_up_to(y + j, value, remaining);
    if (derivatives) store_up_to(derivatives + j, derivative, remaining);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
