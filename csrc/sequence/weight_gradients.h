// The weight gradients of one time chunk: for each matmul, the sum over tokens of the outer product
// of its destination's gradient with its source.
#pragma once

#include <algorithm>

#include "sequence/thread_state.h"

namespace fastlstm {

template <class T>
class WeightGradients {
  using LayerImpl = typename Layer<T>::Impl;
  static_assert(Program::kMaxMatmulsPerOutput <= OuterProductParams<T>::kMaxTargets);
  static constexpr Index kLineElements = kCacheLineBytes / sizeof(T);

 public:
  // Returns the scratch elements that a team needs for time chunks of up to `token_count` tokens.
  static Index compute_memory_size(const LayerImpl& layer, const Program& program,
                                   Index token_count) {
    Index size = 0;
    for (const MatmulOp& matmul : program.matmuls) {
      const GemmKernels<T>& gemm = layer.select_gemm(matmul.row_count(), matmul.source.width);
      const Index float_token_count = may_have_offsets(layer, matmul)
                                          ? token_count
                                          : min_index(token_count, kMinTokensToQuantize);
      size += max_index(compute_matmul_memory_size(gemm, matmul, token_count),
                        compute_matmul_memory_size(layer.kernels.gemm, matmul, float_token_count));
    }
    return size;
  }

  WeightGradients(const LayerImpl& layer, const ThreadState<T>& thread_state,
                  const Program& program, bool is_first_layer)
      : thread_state_(thread_state),
        program_(program),
        token_count_(thread_state.time_chunk.token_count()),
        matmul_count_(Index(program.matmuls.size())) {
    T* memory = thread_state.memory.packed_inputs;
    for (Index index = 0; index < matmul_count_; ++index) {
      const MatmulOp& matmul = program.matmuls[index];
      const bool stays_float = token_count_ < kMinTokensToQuantize ||
                               (is_first_layer && may_have_offsets(layer, matmul) &&
                                has_offset_feature(matmul.source, layer.config.precision));
      const GemmKernels<T>& gemm = stays_float
                                       ? layer.kernels.gemm
                                       : layer.select_gemm(matmul.row_count(), matmul.source.width);
      const Index padded_token_count = round_up(token_count_, kLineElements);
      operands_[index] = {.gemm = &gemm,
                          .leader = index,
                          .scales = memory,
                          .inverse_scales = memory + padded_token_count,
                          .packed = memory + 2 * padded_token_count};
      memory += compute_matmul_memory_size(gemm, matmul, token_count_);
      for (Index preceding = 0; preceding < index; ++preceding) {
        const bool shares_lhs =
            program.matmuls[preceding].destination.offset == matmul.destination.offset &&
            operands_[preceding].gemm == &gemm;
        if (shares_lhs) operands_[index].leader = preceding;
      }
    }
  }

  // compute_smoothing_scales, pack_inputs and accumulate run in this order, in separate phases.
  // Each token's input is scaled by the RMS of its gradient, so a feature that occurs only with
  // small gradients keeps its relative precision.
  void compute_smoothing_scales(TeamTask task) const {
    for (Index index = 0; index < matmul_count_; ++index) {
      const PackedOperand& operand = operands_[index];
      if (operand.leader != index || !operand.gemm->compute_smoothing_scales) continue;
      operand.gemm->compute_smoothing_scales(make_token_matrix(program_.matmuls[index].destination),
                                             task.index, task.count, operand.scales,
                                             operand.inverse_scales);
    }
  }

  void pack_inputs(TeamTask task) const {
    for (Index index = 0; index < matmul_count_; ++index) {
      UnpackedMatrix<T> inputs = make_token_matrix(program_.matmuls[index].source);
      inputs.rhs_smoothing_scales = operands_[operands_[index].leader].scales;
      operands_[index].gemm->pack(inputs, task.index, task.count, operands_[index].packed);
    }
  }

  // `pointers` is scratch memory for two pointers per gate scratch column.
  void accumulate(TeamTask task, T* const* gradients, AccumulatorInit init, T** pointers) const {
    const Index lanes = thread_state_.kernels.lanes;
    for (Index leader = 0; leader < matmul_count_; ++leader) {
      const BufferView& destination = program_.matmuls[leader].destination;
      const Range columns = get_task_columns(task, destination);
      if (operands_[leader].leader != leader || size(columns) == 0) continue;
      const Range units{
          columns.begin / destination.stride * lanes,
          min_index(ceil_div(columns.end, destination.stride) * lanes, destination.width)};
      OuterProductParams<T> params{.lhs = thread_state_.time_chunk.values(destination, 0),
                                   .lhs_columns = columns,
                                   .lhs_smoothing_scales = operands_[leader].inverse_scales,
                                   .targets = {},
                                   .target_count = 0,
                                   .init = init,
                                   .workspace = thread_state_.workspace};
      for (Index index = leader; index < matmul_count_; ++index) {
        if (operands_[index].leader != leader) continue;
        const MatmulOp& matmul = program_.matmuls[index];
        T** const rows = pointers + params.target_count * program_.gate_scratch_size;
        T* const first_row_data =
            gradients[matmul.parameter] + matmul.first_row * matmul.source.width;
        for_each_contiguous_span(
            destination, units, lanes, [&](Index column, Index row, Index count) {
              for (Index i = 0; i < count; ++i)
                rows[column + i] = first_row_data + (row + i) * matmul.source.width;
            });
        params.targets[params.target_count++] = {
            {operands_[index].packed, token_count_, matmul.source.width}, rows};
      }
      operands_[leader].gemm->compute_outer_product(params);
    }
  }

  // Returns the task's columns of `view`, in whole panels, or in cache lines if there are too few
  // panels.
  Range get_task_columns(TeamTask task, const BufferView& view) const {
    const Index column_count = view.gate_count * view.width;
    const Index panel_width = max_index(kLineElements, thread_state_.kernels.panel_width);
    const Index granularity =
        column_count >= 2 * task.count * panel_width ? panel_width : kLineElements;
    const Range task_range = task.partition({0, ceil_div(column_count, granularity)});
    return {min_index(task_range.begin * granularity, column_count),
            min_index(task_range.end * granularity, column_count)};
  }

 private:
  struct PackedOperand {
    const GemmKernels<T>* gemm;
    // The first of the at most two matmuls with the same destination and GEMM kernels. They share
    // their lhs.
    Index leader;
    T* scales;  // the RMS of each token's destination gradient
    T* inverse_scales;
    T* packed;
  };

  static bool may_have_offsets(const LayerImpl& layer, const MatmulOp& matmul) {
    return layer.config.precision != Precision::kFull && matmul.source.buffer_kind == kInput;
  }

  // Returns true if `precision` would leave too few bits for the variation of some feature, judged
  // by a sample of tokens. That is from a mean of about 3 standard deviations in int8, and of
  // about 70 in int16.
  bool has_offset_feature(const BufferView& input, Precision precision) const {
    constexpr Index kSampleCount = 32;
    const T max_range_per_distance = precision == Precision::kInt8 ? 4 : 1. / 16;
    constexpr Index kFeaturesPerPass = 256;
    T* const* const tokens = thread_state_.time_chunk.values(kInput);
    for (Index begin = 0; begin < input.width; begin += kFeaturesPerPass) {
      const Index count = min_index(kFeaturesPerPass, input.width - begin);
      T min_values[kFeaturesPerPass];
      T max_values[kFeaturesPerPass];
      std::copy_n(tokens[0] + input.offset + begin, count, min_values);
      std::copy_n(min_values, count, max_values);
      for (Index sample = 1; sample < kSampleCount; ++sample) {
        const T* const values =
            tokens[sample * (token_count_ - 1) / (kSampleCount - 1)] + input.offset + begin;
        for (Index i = 0; i < count; ++i) {
          min_values[i] = values[i] < min_values[i] ? values[i] : min_values[i];
          max_values[i] = values[i] > max_values[i] ? values[i] : max_values[i];
        }
      }
      for (Index i = 0; i < count; ++i) {
        const T range = max_values[i] - min_values[i];
        const T distance_from_zero = std::max(min_values[i], -max_values[i]);
        if (range > 0 && range < max_range_per_distance * distance_from_zero) return true;
      }
    }
    return false;
  }

  static Index compute_matmul_memory_size(const GemmKernels<T>& gemm, const MatmulOp& matmul,
                                          Index token_count) {
    return 2 * round_up(token_count, kLineElements) +
           round_up(gemm.get_packed_size(token_count, matmul.source.width), kLineElements);
  }

  // Returns `view` as a matrix with one row per token.
  UnpackedMatrix<T> make_token_matrix(const BufferView& view) const {
    return {.pointers = thread_state_.time_chunk.values(view.buffer_kind),
            .is_column_major = false,
            .k = token_count_,
            .n = view.gate_count * view.width,
            .offset = view.offset};
  }

  const ThreadState<T>& thread_state_;
  const Program& program_;
  Index token_count_;
  Index matmul_count_;
  PackedOperand operands_[Program::kMaxMatmuls];
};

}  // namespace fastlstm
