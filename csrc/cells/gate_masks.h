// Config::gate_masks: each gate has its own input and its own mask on h, so it needs its own GEMMs.
#pragma once

#include "cells/preactivations.h"
#include "pointwise/input_mask.h"

namespace fastlstm::FASTLSTM_ISA {

// Sets builder.gate_x and builder.gate_h from the input's blocks [x, mask], one for each gate.
inline void split_input_by_gate(ProgramBuilder& builder) {
  const Index gate_count = count_gates(builder.config.cell);
  const Index block_width = builder.x.width / gate_count;
  const Index hidden_size = builder.config.hidden_size;
  for (Index gate = 0; gate < gate_count; ++gate) {
    BufferView x = builder.x;
    x.offset = gate * block_width;
    x.width = block_width - hidden_size;
    BufferView mask = builder.x;
    mask.offset = x.offset + x.width;
    mask.width = hidden_size;
    builder.gate_x[gate] = x;
    builder.gate_h[gate] = builder.allocate_state(hidden_size);
    builder.add_operation(make_operation(
        InputMask<>{.mask = mask, .source = builder.h_prev, .result = builder.gate_h[gate]}));
  }
}

// Computes the first values.gate_count gates. All GEMMs come first, so that they share one stage.
inline void activate_gates_separately(ProgramBuilder& builder, const BufferView& values,
                                      const OperationSettings& settings) {
  BufferView preactivations[kMaxGates];
  for (Index gate = 0; gate < values.gate_count; ++gate) {
    preactivations[gate] = PreactivationBuilder(builder, gate, 1)
                               .add_matmul(kInputParameters, builder.gate_x[gate])
                               .add_matmul(kRecurrentParameters, builder.gate_h[gate])
                               .build();
  }
  for (Index gate = 0; gate < values.gate_count; ++gate) {
    add_activation(builder,
                   {.preactivations = preactivations[gate], .values = select_gates(values, gate)},
                   make_gate_settings(builder, settings.activations[gate]));
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
