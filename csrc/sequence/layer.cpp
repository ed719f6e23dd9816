#include "sequence/layer.h"

#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "sequence/tape.h"

namespace fastlstm {
namespace {

constexpr const char* kParameterPrefixes[kParameterKindCount] = {
    "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr",
    "weight_ch", "gain_ih",   "gain_hh", "gain_c",  "bias_c"};

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

std::string format_number(double value) {
  char text[32];
  std::snprintf(text, sizeof(text), "%.15g", value);
  return text;
}

[[noreturn]] void throw_invalid_option(const char* name, double value,
                                       const std::string& expected) {
  throw std::invalid_argument(std::string("config.") + name + " is " + format_number(value) +
                              ", expected " + expected);
}

// Also rejects NaN.
template <class Number>
void require_in_range(const char* name, Number value, double min_value, double max_value) {
  if (min_value <= double(value) && double(value) <= max_value) return;
  throw_invalid_option(name, double(value),
                       format_number(min_value) + " to " + format_number(max_value));
}

void validate_gate_masks(const Config& config) {
  const auto require_value = [](const char* name, double value, double expected) {
    if (value != expected)
      throw_invalid_option(name, value, format_number(expected) + " because gate_masks is true");
  };
  require_value("num_layers", double(config.num_layers), 1);
  require_value("bidirectional", config.bidirectional, false);
  require_value("recurrent_dropout", config.recurrent_dropout, 0);
  require_value("layer_norm", config.layer_norm, false);
  if (config.cell == Cell::kLstm) {
    require_value("proj_size", double(config.proj_size), 0);
    require_value("peephole", int(config.peephole), int(Peephole::kNone));
    require_value("coupled", config.coupled, false);
    require_value("input_gate", config.input_gate, true);
    require_value("forget_gate", config.forget_gate, true);
    require_value("output_gate", config.output_gate, true);
  }
  const Index gate_count = count_gates(config.cell);
  if (config.input_size % gate_count || config.input_size / gate_count <= config.hidden_size) {
    throw std::invalid_argument("input_size is " + std::to_string(config.input_size) +
                                ", but gate_masks requires " + std::to_string(gate_count) +
                                " * (features + " + std::to_string(config.hidden_size) + ")");
  }
}

Config validate_config(Config config) {
  require_in_range("peephole", int(config.peephole), 0, int(Peephole::kFull));
  require_in_range("precision", int(config.precision), 0, int(Precision::kInt8));
  if (config.cell != Cell::kLstm) config.proj_size = 0;
  require_in_range("input_size", config.input_size, 1, 1 << 24);
  require_in_range("hidden_size", config.hidden_size, 1, 1 << 15);
  require_in_range("num_layers", config.num_layers, 1, 1 << 10);
  require_in_range("proj_size", config.proj_size, 0, double(config.hidden_size - 1));
  require(!(config.reverse && config.bidirectional),
          "config.reverse must be false when config.bidirectional is true");
  require(!config.coupled || (config.input_gate && config.forget_gate),
          "config.input_gate and config.forget_gate must be true when config.coupled is true");
  require_in_range("gate_clip", config.gate_clip, 0, HUGE_VAL);
  require_in_range("cell_clip", config.cell_clip, 0, HUGE_VAL);
  require_in_range("dropout", config.dropout, 0, 1);
  require_in_range("recurrent_dropout", config.recurrent_dropout, 0, 1);
  require_in_range("zoneout", config.zoneout, 0, 1);
  for (const Activation& activation : config.activations) {
    require_in_range("activations[i].kind", int(activation.kind), 0, Activation::kKinds - 1);
  }
  if (config.gate_masks) validate_gate_masks(config);
  return config;
}

// Sums the rows that the program uses. `rows` is 0 if the cell does not have this parameter.
ParameterShape infer_shape(const Program& program, ParameterKind parameter) {
  ParameterShape shape{kParameterPrefixes[parameter], 0, 0};
  for (const MatmulOp& matmul : program.matmuls) {
    if (matmul.parameter != parameter) continue;
    shape.rows += matmul.row_count();
    shape.columns = matmul.source.width;
  }
  for (const VectorParameter& vector : program.vector_parameters) {
    if (vector.parameter == parameter) shape.rows += vector.view.gate_count * vector.view.width;
  }
  return shape;
}

}  // namespace

LayerDescription::LayerDescription(const Config& requested_config, const IsaKernels& kernels,
                                   Index lanes, Index element_bytes)
    : config(validate_config(requested_config)),
      isa_kernels(kernels),
      directions(config.bidirectional ? 2 : 1),
      sublayers(config.num_layers * directions),
      parameter_indices(sublayers) {
  config.precision = kernels.get_supported_precision(config.precision);
  const auto build_programs = [&](ProgramMode mode, bool is_short_call) {
    ProgramSet program_set;
    for (Index sublayer = 0; sublayer < sublayers; ++sublayer) {
      ProgramBuilder builder(config, sublayer, mode, is_short_call, lanes, element_bytes);
      kernels.float_table.build_cell_program(builder);
      const Program& program = program_set.by_sublayer.emplace_back(builder.build());
      program_set.max_state_buffer_size =
          max_index(program_set.max_state_buffer_size, program.state_buffer_stride);
      program_set.max_gate_scratch_size =
          max_index(program_set.max_gate_scratch_size, program.gate_scratch_size);
    }
    return program_set;
  };
  for (const ProgramMode mode :
       {ProgramMode::kInference, ProgramMode::kEvaluation, ProgramMode::kTraining}) {
    by_mode[int(mode)] = build_programs(mode, /*is_short_call=*/false);
    if (config.precision != Precision::kFull)
      short_by_mode[int(mode)] = build_programs(mode, /*is_short_call=*/true);
  }
  h_size = programs(ProgramMode::kInference)[0].output.width;
  for (Index sublayer = 0; sublayer < sublayers; ++sublayer) {
    for (int kind = 0; kind < kParameterKindCount; ++kind) {
      ParameterShape shape =
          infer_shape(programs(ProgramMode::kInference)[sublayer], ParameterKind(kind));
      if (shape.rows == 0) continue;
      shape.name += "_l" + std::to_string(sublayer / directions);
      if (sublayer % directions == 1) shape.name += "_reverse";
      parameter_indices[sublayer][kind] = Index(parameters.size());
      parameter_count += shape.size();
      parameters.push_back(std::move(shape));
    }
  }
}

template <class T>
Layer<T>::Layer(const Config& config, const std::string& isa) {
  const IsaKernels& kernels = find_isa_kernels(isa);
  impl_ = std::make_shared<Impl>(config, kernels, kernels.get_kernels<T>().lanes, sizeof(T));
}

template <class T>
const Config& Layer<T>::config() const {
  return impl_->config;
}

template <class T>
const std::vector<ParameterShape>& Layer<T>::parameters() const {
  return impl_->parameters;
}

template <class T>
Index Layer<T>::sublayers() const {
  return impl_->sublayers;
}

template <class T>
Index Layer<T>::h_size() const {
  return impl_->h_size;
}

template <class T>
Index Layer<T>::c_size() const {
  const std::vector<BufferView>& state = impl_->programs(ProgramMode::kInference)[0].state;
  return state.size() == 2 ? state[1].width : 0;
}

template <class T>
Index Layer<T>::output_size() const {
  return impl_->directions * impl_->h_size;
}

// `extra` allows aligning the segments to a cache line for any tape address.
template <class T>
TapeSize Layer<T>::tape_size(bool training, bool keeps_x) const {
  const ProgramMode mode = training ? ProgramMode::kTraining : ProgramMode::kEvaluation;
  TapeSize size{.extra = kCacheLineBytes / Index(sizeof(T))};
  for (Index sublayer = 0; sublayer < sublayers(); ++sublayer) {
    const auto long_layout = Tape<T>::create(*impl_, impl_->programs(mode), sublayer, keeps_x);
    const auto short_layout = Tape<T>::create(*impl_, impl_->programs(mode, 0), sublayer, keeps_x);
    size.per_token += long_layout.elements_per_token();
    size.per_early_token += short_layout.elements_per_token() - long_layout.elements_per_token();
    size.per_row += long_layout.elements_per_sequence();
  }
  return size;
}

Index TapeSize::elements(Index tokens, Index rows) const {
  return multiply_sizes({per_token, tokens}) +
         per_early_token * min_index(tokens, kMinTokensToQuantize) +
         multiply_sizes({per_row, rows}) + extra;
}

template class Layer<float>;
template class Layer<double>;

}  // namespace fastlstm
