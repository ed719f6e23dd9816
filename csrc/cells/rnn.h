// The Elman RNN: h' = tanh(W_ih x + b_ih + W_hh h + b_hh), or with another activation.
#pragma once

#include "cells/preactivations.h"

namespace fastlstm::FASTLSTM_ISA {

inline void build_rnn(ProgramBuilder& builder) {
  const BufferView preactivations = builder.allocate_scratch(builder.config.hidden_size);
  builder.add_matmul(kWeightIh, builder.gate_x[0], preactivations);
  builder.add_bias(kBiasIh, preactivations);
  builder.add_matmul(kWeightHh, builder.gate_h[0], preactivations);
  builder.add_bias(kBiasHh, preactivations);
  const Activation activation = builder.get_activation(0, 1, Activation::kTanh);
  add_activation(builder, {.preactivations = preactivations, .values = builder.h},
                 make_gate_settings(builder, activation));
}

}  // namespace fastlstm::FASTLSTM_ISA
