// The LSTM.
//
//   a = W_ih x + b_ih + W_hh h + b_hh     the pre-activations: four parts of hidden_size each
//   i, f, o = sigmoid(a_i, a_f, a_o)      the input, forget and output gates
//   g = tanh(a_g)                         the candidate
//   c' = f * c + i * g
//   h' = o * tanh(c')
#pragma once

#include "cells/compressed_preactivations.h"
#include "cells/gate_masks.h"
#include "cells/preactivations.h"
#include "pointwise/blend.h"
#include "pointwise/gate.h"

namespace fastlstm::FASTLSTM_ISA {

template <class Operand = BufferView>
struct LstmUpdate {
  Operand preactivations, c_prev, c, h;
  Operand saved, bias;  // `saved` holds the pre-activations, compressed if `bias` is present

  enum { kI, kF, kG, kO };

  // SigmoidFraction and TanhFraction defer their divisions, so i * g needs only one. The backward
  // pass reads the gate values, so with is_recompute they overwrite the pre-activations.
  void update_c(const Operand& source, bool is_recompute) const {
    const auto i = compute_sigmoid_fraction(source.load(kI));
    const auto f = sigmoid(source.load(kF));
    const auto g = compute_tanh_fraction(source.load(kG));
    c.store(fma(f, c_prev.load(), i * g));
    if (!is_recompute) return;
    preactivations.store(i.value(), kI);
    preactivations.store(f, kF);
    preactivations.store(g.value(), kG);
  }

  void update_h(const Operand& source, bool is_recompute) const {
    const auto o = compute_sigmoid_fraction(source.load(kO));
    h.store(o * compute_tanh_fraction(c.load()));
    if (is_recompute) preactivations.store(o.value(), kO);
  }

  void compute_gradients() const {
    const auto i = preactivations.load(kI);
    const auto f = preactivations.load(kF);
    const auto g = preactivations.load(kG);
    const auto o = preactivations.load(kO);
    const auto tanh_c = tanh(c.load());
    const auto d_h = h.consume_gradient();
    const auto d_c = fma(d_h * o, tanh_derivative(tanh_c), c.consume_gradient());
    c_prev.add_gradient(d_c * f);
    preactivations.add_gradient(d_c * g * sigmoid_derivative(i), kI);
    preactivations.add_gradient(d_c * c_prev.load() * sigmoid_derivative(f), kF);
    preactivations.add_gradient(d_c * i * tanh_derivative(g), kG);
    preactivations.add_gradient(d_h * tanh_c * sigmoid_derivative(o), kO);
  }

  static LstmPreactivations load_gates(const Operand& gates) {
    return {gates.load(kI), gates.load(kF), gates.load(kG), gates.load(kO)};
  }

  void save_preactivations() const {
    if constexpr (std::is_same_v<Operand, VectorView<float>>) {
      if (bias) {
        const auto [first, second] =
            CompressedPreactivations::compress(load_gates(preactivations), load_gates(bias));
        saved.store(first, 0);
        return saved.store(second, 1);
      }
    }
    saved.copy(preactivations, 4);
  }

  void decompress_saved() const {
    if constexpr (std::is_same_v<Operand, VectorView<float>>) {
      const auto [i, f, g, o] =
          CompressedPreactivations{saved.load(0), saved.load(1)}.decompress(load_gates(bias));
      preactivations.store(i, kI);
      preactivations.store(f, kF);
      preactivations.store(g, kG);
      preactivations.store(o, kO);
    }
  }

  // Two loops, because out-of-order execution overlaps short dependency chains but not long ones.
  static void forward(auto& loop) {
    if (loop.buffer_views().saved.gate_count) {
      loop.for_each_vector([](const LstmUpdate& operands) {
        operands.save_preactivations();
        operands.update_c(operands.preactivations, false);
      });
    } else {
      loop.for_each_vector(
          [](const LstmUpdate& operands) { operands.update_c(operands.preactivations, false); });
    }
    loop.for_each_vector(
        [](const LstmUpdate& operands) { operands.update_h(operands.preactivations, false); });
  }

  static void recompute(auto& loop) {
    const auto recompute_from = [&](Operand LstmUpdate::* member) {
      loop.for_each_vector(
          [=](const LstmUpdate& operands) { operands.update_c(operands.*member, true); });
      loop.for_each_vector(
          [=](const LstmUpdate& operands) { operands.update_h(operands.*member, true); });
    };
    if (!loop.buffer_views().bias.gate_count) return recompute_from(&LstmUpdate::saved);
    loop.for_each_vector([](const LstmUpdate& operands) { operands.decompress_saved(); });
    recompute_from(&LstmUpdate::preactivations);
  }

  static void backward(auto& loop) {
    loop.for_each_vector([](const LstmUpdate& operands) { operands.compute_gradients(); });
  }
};

inline void build_fused_lstm(ProgramBuilder& builder, const BufferView& h) {
  const BufferView preactivations = builder.allocate_scratch(builder.config.hidden_size, 4);
  builder.add_matmul(kWeightIh, builder.x, preactivations);
  builder.add_bias(kBiasIh, preactivations);
  builder.add_matmul(kWeightHh, builder.recurrent_input, preactivations);
  builder.add_bias(kBiasHh, preactivations);
  const bool compresses = builder.should_compress_tape();
  builder.add_operation(make_operation(LstmUpdate<>{
      .preactivations = preactivations,
      .c_prev = builder.c_prev,
      .c = builder.c,
      .h = h,
      .saved = builder.allocate_saved(preactivations.width, compresses ? 2 : 4),
      .bias = compresses ? with_buffer_kind(kParameters, preactivations) : BufferView{}}));
  builder.label_gates("ifgo", preactivations);
}

// ---- The LSTM with options, composed of general operations. See docs/cells.md.

// Adds the peephole connections from c to `gate_count` gates, if enabled. `first_gate` does not
// count the candidate.
inline Activate<> add_peepholes(ProgramBuilder& builder, Index first_gate, Index gate_count,
                                const BufferView& c) {
  const Index hidden_size = builder.config.hidden_size;
  Activate<> operands{};
  if (gate_count > 0 && builder.config.peephole == Peephole::kDiagonal) {
    operands.scale =
        builder.add_vector_parameter(kWeightCh, hidden_size, gate_count, first_gate * hidden_size);
    operands.factor = c;
  } else if (gate_count > 0 && builder.config.peephole == Peephole::kFull) {
    operands.extra_preactivations = builder.allocate_scratch(hidden_size, gate_count);
    builder.add_matmul(kWeightCh, c, operands.extra_preactivations, first_gate * hidden_size);
  }
  return operands;
}

inline void build_general_lstm(ProgramBuilder& builder, const BufferView& h) {
  const Config& config = builder.config;
  const Activation gate_activation = builder.get_activation(0, 3, Activation::kSigmoid);
  const Activation candidate_activation = builder.get_activation(1, 3, Activation::kTanh);
  const Activation output_activation = builder.get_activation(2, 3, Activation::kTanh);
  const bool has_i = config.input_gate;
  const bool has_f = config.forget_gate && !config.coupled;
  // These precede the candidate, and their peepholes read c_prev.
  const Index leading_gate_count = has_i + has_f;
  const Index total_gate_count = leading_gate_count + 1 + config.output_gate;
  const BufferView values = builder.allocate_state(config.hidden_size, total_gate_count);
  const BufferView i = has_i ? select_gates(values, 0) : BufferView{};
  const BufferView f = has_f ? select_gates(values, leading_gate_count - 1) : BufferView{};
  const BufferView g = select_gates(values, leading_gate_count);
  const BufferView o =
      config.output_gate ? select_gates(values, leading_gate_count + 1) : BufferView{};
  builder.label_gates("i", i);
  builder.label_gates("f", f);
  builder.label_gates("g", g);
  builder.label_gates("o", o);

  // The output gate depends on the new c only if it has a peephole.
  const bool has_peepholes = config.peephole != Peephole::kNone;
  const Activate<> leading_peepholes =
      add_peepholes(builder, 0, leading_gate_count, builder.c_prev);
  BufferView preactivations;
  if (!config.gate_masks) {
    preactivations = PreactivationBuilder(builder, 0, total_gate_count)
                         .add_matmul(kInputParameters, builder.x)
                         .add_matmul(kRecurrentParameters, builder.recurrent_input)
                         .build();
  }
  const auto make_settings = [&](Index first_gate, Index gate_count) {
    OperationSettings settings = make_gate_settings(builder, gate_activation);
    if (first_gate <= leading_gate_count && leading_gate_count < first_gate + gate_count)
      settings.activations[leading_gate_count - first_gate] = candidate_activation;
    return settings;
  };
  const auto activate_gates = [&](Index first_gate, Index gate_count, Activate<> operands) {
    operands.preactivations = select_gates(preactivations, first_gate, gate_count);
    operands.values = select_gates(values, first_gate, gate_count);
    if (gate_count > 0) add_activation(builder, operands, make_settings(first_gate, gate_count));
  };
  if (config.gate_masks) {
    activate_gates_separately(builder, values, make_settings(0, total_gate_count));
  } else if (has_peepholes) {
    activate_gates(0, leading_gate_count, leading_peepholes);
    activate_gates(leading_gate_count, 1, {});
  } else {
    activate_gates(0, total_gate_count, {});
  }

  const OperationSettings cell_clip{.clip = config.cell_clip};
  if (config.coupled) {
    builder.add_operation(make_operation(
        Interpolate<>{.previous = builder.c_prev, .gate = i, .updated = g, .result = builder.c},
        cell_clip));
  } else {
    builder.add_operation(make_operation(Blend<>{.retention = f,
                                                 .previous = builder.c_prev,
                                                 .gate = i,
                                                 .updated = g,
                                                 .result = builder.c},
                                         cell_clip));
  }

  BufferView normalized_c = builder.c;
  if (config.layer_norm) {
    normalized_c = PreactivationBuilder(builder, 0, 1)
                       .add_values(kGainC, kBiasC, builder.c)
                       .build(builder.allocate_state(config.hidden_size));
  }
  if (has_peepholes && config.output_gate)
    activate_gates(leading_gate_count + 1, 1,
                   add_peepholes(builder, leading_gate_count, 1, builder.c));
  const BufferView activated_c =
      config.output_gate ? builder.allocate_state(config.hidden_size) : h;
  add_activation(builder, {.preactivations = normalized_c, .values = activated_c},
                 {.activations = {output_activation}});
  if (config.output_gate)
    builder.add_operation(
        make_operation(ApplyGate<>{.gate = o, .source = activated_c, .result = h}));
}

inline void build_lstm(ProgramBuilder& builder) {
  const Config& config = builder.config;
  const bool has_all_gates = config.input_gate && config.forget_gate && config.output_gate;
  const bool has_options = !has_all_gates || config.coupled || config.peephole != Peephole::kNone ||
                           config.cell_clip || config.gate_clip || config.layer_norm ||
                           config.gate_masks || builder.has_custom_activations();

  const BufferView unprojected =
      config.proj_size ? builder.allocate_state(config.hidden_size) : builder.h;
  if (has_options) {
    build_general_lstm(builder, unprojected);
  } else {
    build_fused_lstm(builder, unprojected);
  }
  if (config.proj_size) {
    const BufferView projected = builder.allocate_scratch(config.proj_size);
    builder.add_matmul(kWeightHr, unprojected, projected);
    const BufferView saved = has_options ? BufferView{} : builder.allocate_saved(config.proj_size);
    builder.add_operation(
        make_operation(Copy<>{.source = projected, .result = builder.h, .saved = saved}));
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
