// One timestep of one sublayer, as a list of stages. The time loops run it for any cell type.
#pragma once

#include <vector>

#include "pointwise/operation.h"

namespace fastlstm {

// The parameters that a sublayer can have, in PyTorch's order.
enum ParameterKind {
  kWeightIh,
  kWeightHh,
  kBiasIh,
  kBiasHh,
  kWeightHr,  // the projection
  kWeightCh,  // the peepholes
  kGainIh,
  kGainHh,
  kGainC,
  kBiasC,
  kParameterKindCount
};

// destination += source * W^T, where W is rows [first_row, first_row + row_count()) of `parameter`.
struct MatmulOp {
  ParameterKind parameter;
  Index first_row;
  BufferView source;
  BufferView destination;
  bool initializes_with_bias = false;  // true for the first matmul into `destination`

  Index row_count() const { return destination.gate_count * destination.width; }
  Index weight_count() const { return row_count() * source.width; }
};

// A range of a vector parameter, from `first_row`. Parameters with the same view are summed.
struct VectorParameter {
  ParameterKind parameter;
  Index first_row;
  BufferView view;
};

// Matmuls followed by pointwise operations. A team runs a stage as one phase.
struct Stage {
  Index width;                   // in hidden units
  bool needs_all_units = false;  // if true, threads partition the tokens instead of the units
  Range matmuls = {};
  std::vector<Operation> operations = {};
};

// A value that read_tape can copy.
struct LabeledView {
  char name;
  BufferView view;
};

struct Program {
  static constexpr Index kMaxMatmuls = 8;
  static constexpr Index kMaxMatmulsPerOutput = 2;

  std::vector<MatmulOp> matmuls;
  Range input_matmuls = {};  // independent of the state, so they run once per time chunk
  std::vector<VectorParameter> vector_parameters;
  std::vector<BufferView> vector_views;  // the distinct views of vector_parameters
  std::vector<Stage> stages;
  std::vector<Operation> output_operations;  // compute `output` from the state
  std::vector<BufferView> state;             // h, and c if there is one
  BufferView output;
  std::vector<LabeledView> labeled_views;
  BufferView h_gradient;  // with a tape: a scratch copy of the gradient of h, for step_norms
  // If true, the backward pass recomputes the state buffers between the tape's checkpoints.
  bool can_recompute = false;
  bool has_random_masks = false;
  Index input_features = 0;  // a matmul may read a subrange of them
  Index state_buffer_size = 0;
  Index state_buffer_stride = 0;  // in scratch memory
  Index saved_activations_size = 0;
  Index gate_scratch_size = 0;
  Index weight_count = 0;  // of all matmuls

  Index input_width() const { return input_features; }
};

// Returns the columns that hold `units`, relative to view.offset and rounded up to whole vectors.
inline Range get_column_range(const BufferView& view, Range units, Index lanes) {
  return {units.begin * view.gate_count, (units.end * view.gate_count + lanes - 1) & -lanes};
}

// Calls body(column, row, count) for each span of hidden units that is contiguous both in `view`
// and in a parameter, whose rows are gate-major.
template <class Body>
void for_each_contiguous_span(const BufferView& view, Range units, Index lanes, Body body) {
  Index vector_offset = units.begin / lanes * view.stride;
  for (Index unit = units.begin; unit < units.end; unit += lanes, vector_offset += view.stride) {
    const Index valid_lanes = min_index(lanes, units.end - unit);
    for (Index gate = 0; gate < view.gate_count; ++gate) {
      body(vector_offset + (view.first_gate + gate) * valid_lanes, gate * view.width + unit,
           valid_lanes);
    }
  }
}

}  // namespace fastlstm
