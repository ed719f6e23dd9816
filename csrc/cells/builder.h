// Builds a Program from a cell's matmuls and pointwise operations, in execution order.
//
// The cells are compiled once per ISA, so nothing in this header may be inline.
#pragma once

#include "cells/program.h"

namespace fastlstm {

// Returns a view of `count` adjacent gates. Pointwise operations accept such a view; matmuls do
// not.
BufferView select_gates(const BufferView& view, Index first_gate, Index count = 1);
// Returns a single-gate view of all gates, in memory order. `view` must not come from select_gates.
BufferView flatten_gates(const BufferView& view);
// Returns a view with the same offset and shape in another buffer.
BufferView with_buffer_kind(BufferKind buffer_kind, const BufferView& view);

// Returns the number of gates, including the candidate, if no gate is disabled.
Index count_gates(Cell cell);

enum class ProgramMode {
  kInference,
  kEvaluation,  // with a tape, but without random masks
  kTraining
};

class ProgramBuilder {
 public:
  // is_short_call means fewer than kMinTokensToQuantize tokens.
  ProgramBuilder(const Config& config, Index sublayer, ProgramMode mode, bool is_short_call,
                 Index lanes, Index element_bytes);

  const Config& config;
  const ProgramMode mode;
  const bool is_last_layer;

  // The operands of a timestep, which build_cell_program initializes.
  BufferView x;
  BufferView h_prev, c_prev;
  BufferView recurrent_input;  // h_prev after recurrent dropout, if any
  BufferView h, c;
  // Per-gate matmul inputs: x and recurrent_input, unless config.gate_masks is set.
  BufferView gate_x[kMaxGates], gate_h[kMaxGates];

  bool has_custom_activations() const;
  // Returns true if the tape should store compressed pre-activations.
  bool should_compress_tape() const;
  // Returns this direction's activation number `role` of `role_count`, or `default_kind` if
  // config.activations is empty.
  Activation get_activation(int role, int role_count, Activation::Kind default_kind) const;

  // Allocates values that have gradients, and that the backward pass or several operations read.
  BufferView allocate_state(Index width, Index gate_count = 1);
  // Allocates values that only the backward pass reads. Returns an absent view in inference.
  BufferView allocate_saved(Index width, Index gate_count = 1);
  // Allocates values that exactly one operation reads.
  BufferView allocate_scratch(Index width, Index gate_count = 1);

  // Adds destination += source * weight^T, with one row of `weight` per destination element,
  // starting at `first_row`. A parameter's shape is inferred from its uses here and in the next two
  // functions.
  void add_matmul(ParameterKind weight, const BufferView& source, const BufferView& destination,
                  Index first_row = 0);
  // Has no effect if config.bias is false.
  void add_bias(ParameterKind bias, const BufferView& destination, Index first_row = 0);
  // Returns an operand for a parameter that has one value per hidden unit.
  BufferView add_vector_parameter(ParameterKind parameter, Index width, Index gate_count,
                                  Index first_row);

  void add_operation(const Operation& operation);
  // Adds an operation that reduces over all hidden units of a token, such as layer normalization.
  void add_reduction_operation(const Operation& operation);
  // Adds an operation that computes the sublayer's `output` from the state.
  void add_output_operation(const Operation& operation, const BufferView& output);

  void add_state(const BufferView& state_view);
  // Exposes the gates of `view` to read_tape, with one character of `labels` per gate.
  void label_gates(const char* labels, const BufferView& view);

  Program build();

 private:
  BufferView allocate_buffer(BufferKind buffer_kind, Index& buffer_size, Index width,
                             Index gate_count) const;

  Index direction_;
  bool can_quantize_;
  Index lanes_;
  Index line_elements_;  // elements per cache line
  std::vector<MatmulOp> input_matmuls_;
  Program program_;
};

}  // namespace fastlstm
