// The pre-activations W_ih x + b_ih + W_hh h + b_hh of a cell with options. With layer
// normalization they are gain_ih * LN(W_ih x) + b_ih + gain_hh * LN(W_hh h) + b_hh.
#pragma once

#include "cells/builder.h"
#include "pointwise/activate.h"
#include "pointwise/copy.h"
#include "pointwise/normalize.h"

namespace fastlstm::FASTLSTM_ISA {

// The parameters that apply to x, or to h.
struct ParameterGroup {
  ParameterKind weight, bias, gain;
};
constexpr ParameterGroup kInputParameters{kWeightIh, kBiasIh, kGainIh};
constexpr ParameterGroup kRecurrentParameters{kWeightHh, kBiasHh, kGainHh};

// Builds the pre-activations of `gate_count` adjacent gates.
class PreactivationBuilder {
 public:
  PreactivationBuilder(ProgramBuilder& builder, Index first_gate, Index gate_count)
      : builder_(builder),
        hidden_size_(builder.config.hidden_size),
        first_row_(first_gate * hidden_size_),
        gate_count_(gate_count) {}

  PreactivationBuilder& add_matmul(const ParameterGroup& parameters, const BufferView& source) {
    const bool is_normalized = builder_.config.layer_norm;
    const BufferView preactivations = is_normalized || addend_count_ == 0
                                          ? builder_.allocate_scratch(hidden_size_, gate_count_)
                                          : addends_[0].preactivations;
    builder_.add_matmul(parameters.weight, source, preactivations, first_row_);
    if (!is_normalized) builder_.add_bias(parameters.bias, preactivations, first_row_);
    addends_[addend_count_++] = {parameters.bias, parameters.gain, preactivations};
    return *this;
  }

  // Adds `values`, which are normalized but not multiplied by a weight matrix.
  PreactivationBuilder& add_values(ParameterKind gain, ParameterKind bias,
                                   const BufferView& values) {
    addends_[addend_count_++] = {bias, gain, values};
    return *this;
  }

  // Returns the view of the sum, which is `destination` if that is present.
  BufferView build(const BufferView& destination = {}) {
    if (builder_.config.layer_norm) return build_normalized(destination);
    if (!destination.gate_count) return addends_[0].preactivations;
    builder_.add_operation(
        make_operation(Copy<>{.source = addends_[0].preactivations, .result = destination}));
    return destination;
  }

 private:
  // The sum is initialized from the biases. It has the same offset as they do, so it shares their
  // gradient.
  BufferView build_normalized(const BufferView& destination) {
    const BufferView bias_view = builder_.allocate_scratch(hidden_size_, gate_count_);
    const BufferView total = destination.gate_count ? destination : bias_view;
    for (int i = 0; i < addend_count_; ++i) {
      builder_.add_bias(addends_[i].bias, bias_view, first_row_);
      builder_.add_reduction_operation(make_operation(Normalize<>{
          .source = flatten_gates(addends_[i].preactivations),
          .gain = flatten_gates(builder_.add_vector_parameter(addends_[i].gain, hidden_size_,
                                                              gate_count_, first_row_)),
          .addend = flatten_gates(i == 0 ? with_buffer_kind(kParameters, bias_view) : total),
          .result = flatten_gates(total),
          .standardized = flatten_gates(builder_.allocate_saved(hidden_size_, gate_count_)),
          .inverse_stddev = builder_.allocate_saved(1)}));
    }
    return total;
  }

  struct Addend {
    ParameterKind bias, gain;
    BufferView preactivations;
  };

  ProgramBuilder& builder_;
  Index hidden_size_;
  Index first_row_;
  Index gate_count_;
  Addend addends_[2] = {};
  int addend_count_ = 0;
};

// Returns settings with `activation` for all gates, and config.gate_clip.
inline OperationSettings make_gate_settings(const ProgramBuilder& builder,
                                            const Activation& activation) {
  return {.activations = {activation, activation, activation, activation},
          .clip = builder.config.gate_clip};
}

inline void add_activation(ProgramBuilder& builder, Activate<> operands,
                           const OperationSettings& settings) {
  bool needs_derivatives = settings.clip != 0;
  for (Index gate = 0; gate < operands.values.gate_count; ++gate) {
    needs_derivatives |= !has_derivative_from_output(settings.activations[gate].kind);
  }
  if (needs_derivatives)
    operands.derivatives =
        builder.allocate_saved(operands.values.width, operands.values.gate_count);
  builder.add_operation(make_operation(operands, settings));
}

}  // namespace fastlstm::FASTLSTM_ISA
