// A general activation, for the RNN and for cells with non-default options.
#pragma once

#include "pointwise/loop.h"
#include "simd/activation.h"

namespace fastlstm::FASTLSTM_ISA {

// values = activation(clip(preactivations + extra_preactivations + scale * factor)), per gate. All
// gates share `factor`: c for a peephole, or the reset gate. The derivatives are saved on the tape
// unless they can be computed from `values`.
template <class Operand = BufferView>
struct Activate {
  Operand preactivations, extra_preactivations = {}, scale = {}, factor = {}, values,
                          derivatives = {};

  // IsPlain means that extra_preactivations and scale are absent, and clipping is disabled.
  template <class GateLoop, Activation::Kind Kind, bool IsPlain>
  __attribute__((flatten)) static void forward_gate(
      const Operation& operation, const PointwiseArguments<typename GateLoop::Real>& arguments,
      int gate) {
    using T = typename GateLoop::Real;
    const auto alpha = splat<Vec<T>>(T(operation.settings.activations[gate].alpha));
    const auto beta = splat<Vec<T>>(T(operation.settings.activations[gate].beta));
    const T clip_bound = IsPlain ? 0 : T(operation.settings.clip);
    GateLoop(operation, arguments).for_each_vector([&](const Activate& operands) {
      auto preactivation = operands.preactivations.load(gate);
      if (!IsPlain && operands.extra_preactivations)
        preactivation += operands.extra_preactivations.load(gate);
      if (!IsPlain && operands.scale)
        preactivation = fma(operands.scale.load(gate), operands.factor.load(), preactivation);
      const auto clipped = clip(preactivation, clip_bound);
      const auto [value, derivative] = activate(Kind, clipped.value, alpha, beta);
      operands.values.store(value, gate);
      if (operands.derivatives) operands.derivatives.store(derivative * clipped.derivative, gate);
    });
  }

  template <class GateLoop, int... Kind>
  static void forward(GateLoop& loop, std::integer_sequence<int, Kind...>) {
    using Function =
        void (*)(const Operation&, const PointwiseArguments<typename GateLoop::Real>&, int);
    static constexpr Function kKernelsByKind[][2] = {
        {forward_gate<GateLoop, Activation::Kind(Kind), false>,
         forward_gate<GateLoop, Activation::Kind(Kind), true>}...};
    const auto views = loop.buffer_views();
    const bool is_plain = !views.extra_preactivations.gate_count && !views.scale.gate_count &&
                          loop.settings().clip == 0;
    for (int gate = 0; gate < views.values.gate_count; ++gate) {
      kKernelsByKind[loop.settings().activations[gate].kind][is_plain](loop.operation,
                                                                       loop.arguments, gate);
    }
  }

  static void forward(auto& loop) {
    forward(loop, std::make_integer_sequence<int, Activation::kKinds>{});
  }

  static void backward(auto& loop) {
    const auto views = loop.buffer_views();
    for (int gate = 0; gate < views.values.gate_count; ++gate) {
      const auto kind = loop.settings().activations[gate].kind;
      const auto backpropagate_activation = [&](const Activate& operands) {
        const auto derivative =
            operands.derivatives ? operands.derivatives.load(gate)
                                 : compute_derivative_from_output(kind, operands.values.load(gate));
        const auto d_preactivation = operands.values.consume_gradient(gate) * derivative;
        operands.preactivations.add_gradient(d_preactivation, gate);
        return d_preactivation;
      };
      if (!views.extra_preactivations.gate_count && !views.scale.gate_count) {
        loop.for_each_vector(backpropagate_activation);
        continue;
      }
      loop.for_each_vector([&](const Activate& operands) {
        const auto d_preactivation = backpropagate_activation(operands);
        if (operands.extra_preactivations)
          operands.extra_preactivations.add_gradient(d_preactivation, gate);
        if (!operands.scale) return;
        operands.scale.add_gradient(d_preactivation * operands.factor.load(), gate);
        operands.factor.add_gradient(d_preactivation * operands.scale.load(gate));
      });
    }
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
