// The part of a timestep that all cells share: the state, dropout and zoneout.
#pragma once

#include "cells/gate_masks.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"
#include "pointwise/dropout.h"

namespace fastlstm::FASTLSTM_ISA {

inline void build_cell(ProgramBuilder& builder) {
  switch (builder.config.cell) {
    case Cell::kLstm:
      return build_lstm(builder);
    case Cell::kGru:
      return build_gru(builder);
    case Cell::kRnn:
      return build_rnn(builder);
  }
}

inline void add_zoneout(ProgramBuilder& builder, const BufferView& updated,
                        const BufferView& result, Salt salt) {
  const BufferView previous = with_buffer_kind(kPreviousState, result);
  const OperationSettings settings{.rate = builder.config.zoneout, .salt = salt};
  if (builder.mode == ProgramMode::kTraining) {
    builder.add_operation(make_operation<Zoneout>(
        {.previous = previous, .updated = updated, .result = result}, settings));
  } else {
    builder.add_operation(make_operation<ExpectedZoneout>(
        {.previous = previous, .updated = updated, .result = result}, settings));
  }
}

inline void build_cell_program(ProgramBuilder& builder) {
  const Config& config = builder.config;
  const bool is_training = builder.mode == ProgramMode::kTraining;
  const bool has_c = config.cell == Cell::kLstm;
  const BufferView h =
      builder.allocate_state(config.proj_size ? config.proj_size : config.hidden_size);
  const BufferView c = has_c ? builder.allocate_state(config.hidden_size) : BufferView{};
  builder.add_state(h);
  if (has_c) builder.add_state(c);
  builder.label_gates("c", c);
  builder.h_prev = builder.recurrent_input = with_buffer_kind(kPreviousState, h);
  builder.c_prev = with_buffer_kind(kPreviousState, c);
  builder.h = config.zoneout ? builder.allocate_state(h.width) : h;
  builder.c = config.zoneout && has_c ? builder.allocate_state(c.width) : c;

  if (is_training && config.recurrent_dropout) {
    builder.recurrent_input = builder.allocate_state(h.width);
    builder.add_operation(
        make_operation(Dropout<>{.source = builder.h_prev, .result = builder.recurrent_input},
                       {.rate = config.recurrent_dropout, .salt = kRecurrentDropoutSalt}));
  }
  for (BufferView& x : builder.gate_x) x = builder.x;
  for (BufferView& recurrent_input : builder.gate_h) recurrent_input = builder.recurrent_input;
  if (config.gate_masks) split_input_by_gate(builder);
  build_cell(builder);
  if (config.zoneout) add_zoneout(builder, builder.h, h, kZoneoutHSalt);
  if (config.zoneout && has_c) add_zoneout(builder, builder.c, c, kZoneoutCSalt);
  if (is_training && config.dropout && !builder.is_last_layer) {
    const BufferView output = builder.allocate_scratch(h.width);
    builder.add_output_operation(make_operation(Dropout<>{.source = h, .result = output},
                                                {.rate = config.dropout, .salt = kDropoutSalt}),
                                 output);
  }
}

}  // namespace fastlstm::FASTLSTM_ISA
