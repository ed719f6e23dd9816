// result = gate * source
#pragma once

#include "pointwise/loop.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Operand = BufferView>
struct ApplyGate {
  Operand gate, source, result;

  static void forward(auto& loop) {
    loop.for_each_vector([](const ApplyGate& operands) {
      operands.result.store(operands.gate.load() * operands.source.load());
    });
  }

  static void backward(auto& loop) {
    loop.for_each_vector([](const ApplyGate& operands) {
      const auto d_result = operands.result.consume_gradient();
      operands.gate.add_gradient(d_result * operands.source.load());
      operands.source.add_gradient(d_result * operands.gate.load());
    });
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
