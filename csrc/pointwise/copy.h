// Copies a GEMM output, such as the projection, to the state buffer.
#pragma once

#include "pointwise/loop.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Operand = BufferView>
struct Copy {
  Operand source, result;
  Operand saved = {};  // for recompute

  static void forward(auto& loop) {
    loop.for_each_vector([](const Copy& operands) {
      operands.result.store(operands.source.load());
      if (operands.saved) operands.saved.store(operands.source.load());
    });
  }

  static void recompute(auto& loop) {
    loop.for_each_vector(
        [](const Copy& operands) { operands.result.store(operands.saved.load()); });
  }

  static void backward(auto& loop) {
    loop.for_each_vector([](const Copy& operands) {
      operands.source.add_gradient(operands.result.consume_gradient());
    });
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
