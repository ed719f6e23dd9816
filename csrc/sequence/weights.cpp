#include "sequence/weights.h"

#include <algorithm>
#include <stdexcept>

#include "gemm/int8_bounds.h"
#include "runtime/parallel.h"
#include "sequence/planner.h"

namespace fastlstm {
namespace {

// Which packing steps are amortized, given how often the weights will be used.
struct PackingOptions {
  bool quantize = true;  // has no effect if the layer's precision is kFull
  // If true, these weights are used only once, so they are read without packing.
  bool input_in_place = false;
  bool recurrent_in_place = false;
  bool outlives_parameters = false;
};

// Returns the parameter row of each destination column. Padding columns are null.
template <class Value>
const Value** map_columns_to_rows(const MatmulOp& matmul, const Value* parameter, Index row_stride,
                                  Index lanes, Index padded_columns, Arena& arena) {
  const Value** rows = arena.allocate<const Value*>(padded_columns);
  std::fill(rows + matmul.row_count(), rows + padded_columns, nullptr);
  for_each_contiguous_span(matmul.destination, {0, matmul.destination.width}, lanes,
                           [&](Index column, Index row, Index count) {
                             for (Index i = 0; i < count; ++i) {
                               rows[column + i] =
                                   parameter + (matmul.first_row + row + i) * row_stride;
                             }
                           });
  return rows;
}

const GemmKernels<float>& select_prequantized_gemm(const IsaKernels& kernels,
                                                   const UnpackedMatrix<float>& matrix, int bits) {
  const auto meets_bounds = [&](const std::int16_t* integers) {
    return compute_min_int8_scale(integers, matrix.k, 0) <= 1;
  };
  const bool can_use_int8 =
      bits == 8 && (!kernels.integer_table.int8_requires_bounds ||
                    std::all_of(matrix.integers, matrix.integers + matrix.n, meets_bounds));
  const Precision precision =
      kernels.get_supported_precision(can_use_int8 ? Precision::kInt8 : Precision::kInt16);
  return precision == Precision::kFull ? kernels.float_table.dequantized
                                       : *kernels.get_fixed_point_kernels(precision).gemm;
}

// Makes a column-major matrix refer to a copy of its values in `arena`.
void copy_columns(UnpackedMatrix<float>& matrix, Index padded_columns, Arena& arena) {
  const float** const columns = arena.allocate<const float*>(padded_columns);
  float* const values = arena.allocate<float>(matrix.n * matrix.k);
  std::fill(columns + matrix.n, columns + padded_columns, nullptr);
  for (Index column = 0; column < matrix.n; ++column) {
    columns[column] = values + column * matrix.k;
    std::copy_n(matrix.pointers[column], matrix.k, values + column * matrix.k);
  }
  matrix.pointers = columns;
}

template <class T>
WeightMatrix<T> make_weight_matrix(const typename Layer<T>::Impl& layer, Index sublayer,
                                   const MatmulOp& matmul, const Parameter<T>& parameter, Pass pass,
                                   PackingOptions options, Arena& scratch, Arena& arena) {
  const Index lanes = layer.kernels.lanes;
  const Index padded_columns = round_up(matmul.row_count(), layer.kernels.panel_width);
  const Index column_count = matmul.source.width;
  const bool is_forward = pass == Pass::kForward;
  UnpackedMatrix<T> unpacked{.pointers = map_columns_to_rows(matmul, parameter.values,
                                                             parameter.integers ? 1 : column_count,
                                                             lanes, padded_columns, scratch),
                             .is_column_major = is_forward,
                             .k = is_forward ? column_count : matmul.row_count(),
                             .n = is_forward ? matmul.row_count() : column_count};
  const GemmKernels<T>* gemm = options.quantize && layer.can_quantize(pass)
                                   ? &layer.select_gemm(unpacked.k, unpacked.n)
                                   : &layer.kernels.gemm;
  if constexpr (std::is_same_v<T, float>) {
    if (parameter.integers) {
      if (!is_forward)
        throw std::invalid_argument(
            "Parameter::integers must be null for Pass::kBackward: quantized weights support only "
            "inference");
      unpacked.integers = map_columns_to_rows(matmul, parameter.integers, column_count, lanes,
                                              padded_columns, scratch);
      gemm = &select_prequantized_gemm(layer.isa_kernels, unpacked, parameter.bits);
      unpacked.lhs_smoothing_scales = parameter.balance;
      if (parameter.balance) unpacked.tolerance = get_quantization_tolerance(parameter.bits);
    } else if (gemm->compute_smoothing_scales) {
      unpacked.lhs_smoothing_scales = scratch.allocate<T>(unpacked.k);
      unpacked.rhs_smoothing_scales = scratch.allocate<T>(unpacked.k);
      if (is_forward) {
        gemm =
            layer.isa_kernels.get_fixed_point_kernels(layer.config.precision).gemm_with_residuals;
        const int bits = 32 / int(gemm->values_per_element);
        const bool reads_input = sublayer < layer.directions && matmul.source.buffer_kind == kInput;
        unpacked.tolerance = get_training_tolerance(bits, reads_input);
        // Raw features may have offsets far beyond the precision of the residual pass.
        if (bits == 8 && reads_input) {
          unpacked.float_fallback = layer.kernels.matmul_unpacked;
          if (options.outlives_parameters) copy_columns(unpacked, padded_columns, arena);
        }
      }
    }
  }
  return {gemm, {nullptr, unpacked.k, unpacked.n}, unpacked};
}

template <class T>
T* gather_vector_parameters(const typename Weights<T>::Impl& weights, Index sublayer,
                            Arena& arena) {
  const auto& layer = weights.layer.impl();
  // A program with a tape has a larger gate scratch, but the same vector parameters.
  const Program& program = layer.programs(ProgramMode::kInference)[sublayer];
  T* values = arena.allocate<T>(program.gate_scratch_size);
  std::fill_n(values, program.gate_scratch_size, 0);
  for (const VectorParameter& parameter : program.vector_parameters) {
    const T* source =
        weights.parameters[layer.parameter_indices[sublayer][parameter.parameter]].values +
        parameter.first_row;
    for_each_contiguous_span(parameter.view, {0, parameter.view.width}, layer.kernels.lanes,
                             [&](Index column, Index row, Index count) {
                               for (Index i = 0; i < count; ++i)
                                 values[parameter.view.offset + column + i] += source[row + i];
                             });
  }
  return values;
}

template <class T>
PackedWeights<T> pack_weights(Context::Impl& context, const typename Weights<T>::Impl& weights,
                              Pass pass, PackingOptions options, Arena& arena) {
  const auto& layer = weights.layer.impl();
  const ProgramSet& programs = layer.programs(ProgramMode::kInference);
  auto* sublayers = arena.allocate<SublayerWeights<T>>(layer.sublayers);
  PackedWeights<T> result{sublayers, 0, 0};
  Index packed_elements = 0;
  bool needs_smoothing = false;
  for (Index sublayer = 0; sublayer < layer.sublayers; ++sublayer) {
    const Program& program = programs[sublayer];
    const Index* indices = layer.parameter_indices[sublayer].data();
    auto* matrix = arena.allocate<WeightMatrix<T>>(program.matmuls.size());
    sublayers[sublayer] = {matrix, gather_vector_parameters<T>(weights, sublayer, arena)};
    for (const MatmulOp& matmul : program.matmuls) {
      const Parameter<T>& parameter = weights.parameters[indices[matmul.parameter]];
      *matrix = make_weight_matrix(layer, sublayer, matmul, parameter, pass, options,
                                   context.scratch, arena);
      result.values_per_element =
          max_index(result.values_per_element, matrix->gemm->values_per_element);
      const bool reads_input = matmul.source.buffer_kind == kInput;
      (reads_input ? result.input_elements : result.recurrent_elements) +=
          matmul.weight_count() / matrix->gemm->values_per_element;
      if (parameter.integers ||
          !(reads_input ? options.input_in_place : options.recurrent_in_place)) {
        const Index size = matrix->gemm->get_packed_size(matrix->packed.k, matrix->packed.n);
        matrix->packed.data = arena.allocate<T>(size);
        packed_elements += size * matrix->gemm->values_per_element;
        needs_smoothing |= matrix->unpacked.rhs_smoothing_scales != nullptr;
      }
      ++matrix;
    }
  }
  if (packed_elements == 0) return result;

  constexpr double kNanosecondsPerElement = 0.08;
  const int thread_count =
      choose_thread_count(context, kNanosecondsPerElement * double(packed_elements));
  const auto for_each_matrix = [&](auto body) {
    for (Index sublayer = 0; sublayer < layer.sublayers; ++sublayer) {
      const WeightMatrix<T>* const matrices = sublayers[sublayer].matrices;
      std::for_each(matrices, matrices + programs[sublayer].matmuls.size(), body);
    }
  };
  run_threads(context, thread_count, thread_count, [&](Thread& thread) {
    thread.parallel_for(needs_smoothing ? thread_count : 0, [&](Index task_index) {
      for_each_matrix([&](const WeightMatrix<T>& matrix) {
        const UnpackedMatrix<T>& source = matrix.unpacked;
        if (!source.rhs_smoothing_scales) return;
        matrix.gemm->compute_smoothing_scales(source, task_index, thread_count,
                                              const_cast<T*>(source.lhs_smoothing_scales),
                                              const_cast<T*>(source.rhs_smoothing_scales));
      });
    });
    thread.parallel_for(thread_count, [&](Index task_index) {
      for_each_matrix([&](const WeightMatrix<T>& matrix) {
        T* const packed = const_cast<T*>(matrix.packed.data);
        if (packed) matrix.gemm->pack(matrix.unpacked, task_index, thread_count, packed);
      });
    });
  });
  for_each_matrix([](const WeightMatrix<T>& matrix) {
    if (matrix.gemm->finalize)
      matrix.gemm->finalize(matrix.unpacked, const_cast<T*>(matrix.packed.data));
  });
  return result;
}

}  // namespace

template <class T>
Weights<T>::Weights(const Layer<T>& layer, std::vector<Parameter<T>> parameters) {
  if (parameters.size() != layer.parameters().size()) {
    throw std::invalid_argument("parameters has " + std::to_string(parameters.size()) +
                                " elements, expected " + std::to_string(layer.parameters().size()));
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const bool may_be_quantized = std::is_same_v<T, float> && layer.parameters()[i].columns > 0 &&
                                  (parameters[i].bits == 8 || parameters[i].bits == 16);
    const std::string& name = layer.parameters()[i].name;
    if (!parameters[i].values)
      throw std::invalid_argument(name + ".values is null, expected an array");
    if (parameters[i].integers && !may_be_quantized) {
      throw std::invalid_argument(name + ".integers is set and bits is " +
                                  std::to_string(parameters[i].bits) +
                                  ", but only a float matrix with bits 8 or 16 can be quantized");
    }
  }
  impl_.reset(new Impl{.layer = layer, .parameters = std::move(parameters)});
}

template <class T>
Weights<T> Weights<T>::packed(Context& context, Pass pass) const {
  if (impl_->memory)
    throw std::invalid_argument("packed() requires borrowed Weights, but these are already packed");
  context.impl().begin_call();
  const std::shared_ptr<Impl> packed_impl(new Impl{.layer = impl_->layer, .pass = pass});
  Arena& memory = packed_impl->memory.emplace(context.impl().scratch.allocator());
  packed_impl->packed =
      pack_weights<T>(context.impl(), *impl_, pass, {.outlives_parameters = true}, memory);
  return Weights(packed_impl);
}

template <class T>
const Layer<T>& Weights<T>::layer() const {
  return impl_->layer;
}

template <class T>
PackedWeights<T> get_packed_weights(Context::Impl& context, const Weights<T>& weights, Pass pass,
                                    const Batch& batch) {
  const auto& impl = weights.impl();
  if (impl.memory && impl.pass != pass) {
    throw std::invalid_argument(
        pass == Pass::kForward ? "weights is packed for Pass::kBackward, expected Pass::kForward"
                               : "weights is packed for Pass::kForward, expected Pass::kBackward");
  }
  if (impl.memory) return impl.packed;
  const bool quantize =
      impl.layer.config().precision != Precision::kFull && batch.tokens() >= kMinTokensToQuantize;
  const bool is_single_chunk =
      !quantize && multiply_sizes({batch.steps, batch.rows}) <= kMaxBatchBlockSize;
  const PackingOptions options{.quantize = quantize,
                               .input_in_place = is_single_chunk,
                               .recurrent_in_place = is_single_chunk && batch.steps == 1};
  return pack_weights<T>(context, impl, pass, options, context.scratch);
}

template <class T>
T* get_vector_parameters(const Weights<T>& weights, Index sublayer, Arena& scratch) {
  const auto& impl = weights.impl();
  return impl.memory ? impl.packed.sublayers[sublayer].vector_parameters
                     : gather_vector_parameters<T>(impl, sublayer, scratch);
}

template float* get_vector_parameters(const Weights<float>&, Index, Arena&);
template double* get_vector_parameters(const Weights<double>&, Index, Arena&);
template class Weights<float>;
template class Weights<double>;
template PackedWeights<float> get_packed_weights(Context::Impl&, const Weights<float>&, Pass,
                                                 const Batch&);
template PackedWeights<double> get_packed_weights(Context::Impl&, const Weights<double>&, Pass,
                                                  const Batch&);

}  // namespace fastlstm
