// result = mask * source, where the mask is a range of the layer's input features.
#pragma once

#include "pointwise/loop.h"

namespace fastlstm::FASTLSTM_ISA {

// The input and its gradient are the caller's arrays, which have no padding, so the loads and
// stores are partial.
template <class Operand = BufferView>
struct InputMask {
  Operand mask, source, result;

  static void forward(auto& loop) {
    loop.for_each_vector([&](const InputMask& operands) {
      operands.result.store(load_up_to(operands.mask.values, loop.valid_lanes) *
                            operands.source.load());
    });
  }

  static void backward(auto& loop) {
    loop.for_each_vector([&](const InputMask& operands) {
      const auto d_result = operands.result.consume_gradient();
      operands.source.add_gradient(d_result * load_up_to(operands.mask.values, loop.valid_lanes));
      if (loop.arguments.gradients[kInput][loop.token])
        store_up_to(operands.mask.gradients, d_result * operands.source.load(), loop.valid_lanes);
    });
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
