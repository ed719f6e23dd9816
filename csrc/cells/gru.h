// The GRU, in PyTorch's formulation.
//
//   input = W_ih x + b_ih,  recurrent = W_hh h + b_hh     three parts of hidden_size each
//   r, z = sigmoid(input + recurrent)                     the reset and update gates
//   n = tanh(input + r * recurrent)                       the candidate
//   h' = z * h + (1 - z) * n
#pragma once

#include "cells/gate_masks.h"
#include "cells/preactivations.h"
#include "pointwise/blend.h"
#include "pointwise/gate.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Operand = BufferView>
struct GruUpdate {
  Operand input_preactivations, recurrent_preactivations, h_prev, h;
  Operand gates;  // saved on the tape

  enum { kR, kZ, kN, kNRecurrent };

  void update_h(auto z, auto n) const { h.store(fma(z, h_prev.load() - n, n)); }

  void compute_outputs() const {
    const auto r = sigmoid(input_preactivations.load(kR) + recurrent_preactivations.load(kR));
    const auto z = sigmoid(input_preactivations.load(kZ) + recurrent_preactivations.load(kZ));
    const auto n_recurrent = recurrent_preactivations.load(kN);
    const auto n = tanh(fma(r, n_recurrent, input_preactivations.load(kN)));
    update_h(z, n);
    if (!gates) return;
    gates.store(r, kR);
    gates.store(z, kZ);
    gates.store(n, kN);
    gates.store(n_recurrent, kNRecurrent);
  }

  void compute_gradients() const {
    const auto r = gates.load(kR);
    const auto z = gates.load(kZ);
    const auto n = gates.load(kN);
    const auto d_h = h.consume_gradient();
    const auto d_n = fma(-z, d_h, d_h) * tanh_derivative(n);
    const auto d_z = d_h * (h_prev.load() - n) * sigmoid_derivative(z);
    const auto d_r = d_n * gates.load(kNRecurrent) * sigmoid_derivative(r);
    h_prev.add_gradient(d_h * z);
    input_preactivations.add_gradient(d_r, kR);
    input_preactivations.add_gradient(d_z, kZ);
    input_preactivations.add_gradient(d_n, kN);
    recurrent_preactivations.add_gradient(d_r, kR);
    recurrent_preactivations.add_gradient(d_z, kZ);
    recurrent_preactivations.add_gradient(d_n * r, kN);
  }

  static void forward(auto& loop) {
    loop.for_each_vector([](const GruUpdate& operands) { operands.compute_outputs(); });
  }

  static void recompute(auto& loop) {
    loop.for_each_vector([](const GruUpdate& operands) {
      operands.update_h(operands.gates.load(kZ), operands.gates.load(kN));
    });
  }

  static void backward(auto& loop) {
    loop.for_each_vector([](const GruUpdate& operands) { operands.compute_gradients(); });
  }
};

inline void build_fused_gru(ProgramBuilder& builder) {
  const BufferView input_preactivations = builder.allocate_scratch(builder.config.hidden_size, 3);
  builder.add_matmul(kWeightIh, builder.x, input_preactivations);
  builder.add_bias(kBiasIh, input_preactivations);
  const BufferView recurrent_preactivations =
      builder.allocate_scratch(builder.config.hidden_size, 3);
  builder.add_matmul(kWeightHh, builder.recurrent_input, recurrent_preactivations);
  builder.add_bias(kBiasHh, recurrent_preactivations);
  const BufferView gates = builder.allocate_saved(builder.config.hidden_size, 4);
  builder.add_operation(
      make_operation(GruUpdate<>{.input_preactivations = input_preactivations,
                                 .recurrent_preactivations = recurrent_preactivations,
                                 .h_prev = builder.h_prev,
                                 .h = builder.h,
                                 .gates = gates}));
  builder.label_gates("rzn", gates);
}

// ---- The GRU with options, composed of general operations. See docs/cells.md.

inline void build_general_gru(ProgramBuilder& builder) {
  const Index hidden_size = builder.config.hidden_size;
  const OperationSettings gate_settings =
      make_gate_settings(builder, builder.get_activation(0, 2, Activation::kSigmoid));
  const OperationSettings candidate_settings =
      make_gate_settings(builder, builder.get_activation(1, 2, Activation::kTanh));
  const BufferView gates = builder.allocate_state(hidden_size, 2);
  const BufferView r = select_gates(gates, 0);
  const BufferView z = select_gates(gates, 1);
  const BufferView n = builder.allocate_state(hidden_size);
  const BufferView n_x = builder.gate_x[2];
  const BufferView n_h = builder.gate_h[2];
  builder.label_gates("rz", gates);
  builder.label_gates("n", n);

  // This matmul is added first, so that it shares a stage with those of r and z.
  PreactivationBuilder n_recurrent(builder, 2, 1);
  if (builder.config.reset_after) n_recurrent.add_matmul(kRecurrentParameters, n_h);
  if (builder.config.gate_masks) {
    activate_gates_separately(builder, gates, gate_settings);
  } else {
    const BufferView preactivations = PreactivationBuilder(builder, 0, 2)
                                          .add_matmul(kInputParameters, builder.x)
                                          .add_matmul(kRecurrentParameters, builder.recurrent_input)
                                          .build();
    add_activation(builder, {.preactivations = preactivations, .values = gates}, gate_settings);
  }

  if (builder.config.reset_after) {
    // The backward pass reads this pre-activation, so it must be in the state buffer.
    const BufferView recurrent_preactivations =
        n_recurrent.build(builder.allocate_state(hidden_size));
    const BufferView input_preactivations =
        PreactivationBuilder(builder, 2, 1).add_matmul(kInputParameters, n_x).build();
    add_activation(builder,
                   {.preactivations = input_preactivations,
                    .scale = recurrent_preactivations,
                    .factor = r,
                    .values = n},
                   candidate_settings);
  } else {
    const BufferView reset_h = builder.allocate_state(hidden_size);
    builder.add_operation(make_operation(ApplyGate<>{.gate = r, .source = n_h, .result = reset_h}));
    const BufferView n_preactivations = PreactivationBuilder(builder, 2, 1)
                                            .add_matmul(kInputParameters, n_x)
                                            .add_matmul(kRecurrentParameters, reset_h)
                                            .build();
    add_activation(builder, {.preactivations = n_preactivations, .values = n}, candidate_settings);
  }
  builder.add_operation(make_operation(
      Interpolate<>{.previous = n, .gate = z, .updated = builder.h_prev, .result = builder.h}));
}

inline void build_gru(ProgramBuilder& builder) {
  const Config& config = builder.config;
  if (!config.reset_after || config.gate_clip || config.layer_norm || config.gate_masks ||
      builder.has_custom_activations()) {
    build_general_gru(builder);
  } else {
    build_fused_gru(builder);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
