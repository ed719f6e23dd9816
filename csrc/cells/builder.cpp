#include "cells/builder.h"

#include <algorithm>
#include <stdexcept>

#include "gemm/precision.h"

namespace fastlstm {

BufferView select_gates(const BufferView& view, Index first_gate, Index count) {
  BufferView result = view;
  result.first_gate += first_gate;
  result.gate_count = count;
  return result;
}

BufferView flatten_gates(const BufferView& view) {
  if (view.gate_count == 0) return view;
  return {.buffer_kind = view.buffer_kind,
          .offset = view.offset,
          .stride = view.stride / view.gate_count,
          .width = view.width * view.gate_count,
          .gate_count = 1};
}

BufferView with_buffer_kind(BufferKind buffer_kind, const BufferView& view) {
  BufferView result = view;
  result.buffer_kind = buffer_kind;
  return result;
}

Index count_gates(Cell cell) { return cell == Cell::kLstm ? 4 : cell == Cell::kGru ? 3 : 1; }

static Index count_directions(const Config& config) { return config.bidirectional ? 2 : 1; }

ProgramBuilder::ProgramBuilder(const Config& layer_config, Index sublayer, ProgramMode program_mode,
                               bool is_short_call, Index lanes, Index element_bytes)
    : config(layer_config),
      mode(program_mode),
      is_last_layer(sublayer / count_directions(config) + 1 == config.num_layers),
      direction_(sublayer % count_directions(config)),
      can_quantize_(config.precision != Precision::kFull && element_bytes == sizeof(float) &&
                    !is_short_call),
      lanes_(lanes),
      line_elements_(kCacheLineBytes / element_bytes) {
  const Index previous_layer_width =
      count_directions(config) * (config.proj_size ? config.proj_size : config.hidden_size);
  const Index width =
      sublayer < count_directions(config) ? config.input_size : previous_layer_width;
  x = {.buffer_kind = kInput, .stride = lanes, .width = width, .gate_count = 1};
}

bool ProgramBuilder::has_custom_activations() const { return !config.activations.empty(); }

// If the recurrent GEMM stays in float32, compressing the tape costs more time than it saves.
bool ProgramBuilder::should_compress_tape() const {
  return can_quantize_ && mode != ProgramMode::kInference &&
         should_quantize(h.width, 4 * config.hidden_size);
}

Activation ProgramBuilder::get_activation(int role, int role_count,
                                          Activation::Kind default_kind) const {
  const auto count = Index(config.activations.size());
  if (count == 0) return {.kind = default_kind};
  if (count != role_count && count != role_count * count_directions(config)) {
    throw std::invalid_argument("config.activations has " + std::to_string(count) +
                                " elements, expected 0 or " + std::to_string(role_count) + ", or " +
                                std::to_string(2 * role_count) + " in a bidirectional layer");
  }
  return config.activations[(direction_ * role_count + role) % count];
}

BufferView ProgramBuilder::allocate_buffer(BufferKind buffer_kind, Index& buffer_size, Index width,
                                           Index gate_count) const {
  const BufferView view{.buffer_kind = buffer_kind,
                        .offset = buffer_size,
                        .stride = gate_count * lanes_,
                        .width = width,
                        .gate_count = gate_count};
  buffer_size += round_up(width, line_elements_) * gate_count;
  return view;
}

BufferView ProgramBuilder::allocate_state(Index width, Index gate_count) {
  return allocate_buffer(kState, program_.state_buffer_size, width, gate_count);
}

BufferView ProgramBuilder::allocate_saved(Index width, Index gate_count) {
  return mode == ProgramMode::kInference
             ? BufferView{}
             : allocate_buffer(kSavedActivations, program_.saved_activations_size, width,
                               gate_count);
}

BufferView ProgramBuilder::allocate_scratch(Index width, Index gate_count) {
  return allocate_buffer(kGateScratch, program_.gate_scratch_size, width, gate_count);
}

void ProgramBuilder::add_matmul(ParameterKind weight, const BufferView& source,
                                const BufferView& destination, Index first_row) {
  const MatmulOp matmul{
      .parameter = weight, .first_row = first_row, .source = source, .destination = destination};
  if (source.buffer_kind == kInput) return input_matmuls_.push_back(matmul);
  auto& stages = program_.stages;
  if (stages.empty() || !stages.back().operations.empty() ||
      stages.back().width != destination.width) {
    const auto next_index = Index(program_.matmuls.size());
    stages.push_back({.width = destination.width, .matmuls = {next_index, next_index}});
  }
  program_.matmuls.push_back(matmul);
  ++stages.back().matmuls.end;
}

void ProgramBuilder::add_bias(ParameterKind bias, const BufferView& destination, Index first_row) {
  if (config.bias) program_.vector_parameters.push_back({bias, first_row, destination});
}

BufferView ProgramBuilder::add_vector_parameter(ParameterKind parameter, Index width,
                                                Index gate_count, Index first_row) {
  const BufferView view = allocate_scratch(width, gate_count);
  program_.vector_parameters.push_back({parameter, first_row, view});
  return with_buffer_kind(kParameters, view);
}

// Appends to the last stage even if it has needs_all_units: a partition by tokens suits any
// pointwise operation.
void ProgramBuilder::add_operation(const Operation& operation) {
  const auto is_present = [](const BufferView& view) { return view.gate_count > 0; };
  const Index width =
      std::find_if(operation.operands, std::end(operation.operands), is_present)->width;
  auto& stages = program_.stages;
  if (stages.empty() || stages.back().width != width) stages.push_back({.width = width});
  stages.back().operations.push_back(operation);
}

void ProgramBuilder::add_reduction_operation(const Operation& operation) {
  auto& stages = program_.stages;
  if (stages.empty() || !stages.back().needs_all_units) {
    stages.push_back({.width = config.hidden_size, .needs_all_units = true});
  }
  stages.back().operations.push_back(operation);
}

void ProgramBuilder::add_output_operation(const Operation& operation, const BufferView& output) {
  program_.output_operations.push_back(operation);
  program_.output = output;
}

void ProgramBuilder::add_state(const BufferView& state_view) {
  if (program_.state.empty()) program_.output = state_view;
  program_.state.push_back(state_view);
}

void ProgramBuilder::label_gates(const char* labels, const BufferView& view) {
  for (Index gate = 0; view.gate_count > 0 && labels[gate]; ++gate) {
    program_.labeled_views.push_back({labels[gate], select_gates(view, gate)});
  }
}

Program ProgramBuilder::build() {
  if (input_matmuls_.empty()) {
    throw std::invalid_argument("config.cell is " + std::to_string(int(config.cell)) +
                                ", expected an enumerator of Cell");
  }
  auto& matmuls = program_.matmuls;
  const auto input_matmul_count = Index(input_matmuls_.size());
  matmuls.insert(matmuls.begin(), input_matmuls_.begin(), input_matmuls_.end());
  program_.input_matmuls = {0, input_matmul_count};
  program_.input_features = x.width;
  for (Stage& stage : program_.stages) {
    stage.matmuls = {stage.matmuls.begin + input_matmul_count,
                     stage.matmuls.end + input_matmul_count};
  }
  for (auto matmul = matmuls.begin(); matmul != matmuls.end(); ++matmul) {
    const auto has_same_destination = [&](const MatmulOp& other) {
      return other.destination.offset == matmul->destination.offset;
    };
    const Index preceding_count = std::count_if(matmuls.begin(), matmul, has_same_destination);
    if (preceding_count >= Program::kMaxMatmulsPerOutput ||
        matmul - matmuls.begin() >= Program::kMaxMatmuls) {
      throw std::logic_error("the cell program has " + std::to_string(matmuls.size()) +
                             " matmuls, and " + std::to_string(preceding_count + 1) +
                             " with one destination, expected at most " +
                             std::to_string(Program::kMaxMatmuls) + " and " +
                             std::to_string(Program::kMaxMatmulsPerOutput));
    }
    matmul->initializes_with_bias = preceding_count == 0;
    program_.weight_count += matmul->weight_count();
  }
  for (const VectorParameter& parameter : program_.vector_parameters) {
    auto& views = program_.vector_views;
    const auto has_same_offset = [&](const BufferView& view) {
      return view.offset == parameter.view.offset;
    };
    if (std::none_of(views.begin(), views.end(), has_same_offset)) views.push_back(parameter.view);
  }
  program_.has_random_masks = mode == ProgramMode::kTraining &&
                              (config.dropout || config.recurrent_dropout || config.zoneout);
  program_.can_recompute = std::ranges::all_of(program_.stages, [](const Stage& stage) {
    return std::ranges::all_of(
        stage.operations, [](const Operation& operation) { return operation.float32.recompute; });
  });
  if (mode != ProgramMode::kInference)
    program_.h_gradient = allocate_scratch(program_.state[0].width);
  // A stride of an odd number of cache lines maps adjacent tokens to different cache sets.
  program_.state_buffer_stride = (program_.state_buffer_size / line_elements_ | 1) * line_elements_;
  program_.gate_scratch_size = (program_.gate_scratch_size / line_elements_ | 1) * line_elements_;
  return std::move(program_);
}

}  // namespace fastlstm
