// The backward time loop. A timestep computes only the gradients that the next iteration needs. The
// gradients of the weights and of the input are large GEMMs over each time chunk.
#pragma once

#include "sequence/weight_gradients.h"

namespace fastlstm {

// The gradient accumulators of one shard.
template <class T>
struct GradientAccumulators {
  T* matrices[kParameterKindCount];  // indexed by ParameterKind
  double* vectors;        // the gradients of the vector parameters, in the gate scratch layout
  double* squared_norms;  // of the gradient of h, indexed by time; null if step_norms is null
};

// The gradients that a job reads and writes.
template <class T>
struct JobGradients {
  TokenArray<T> output;
  bool last_only;  // if true, `output` applies only to each sequence's last timestep
  TokenArray<T> input;
  const GradientAccumulators<T>& accumulators;
};

// The scratch memory of one thread.
template <class T>
struct BackwardMemory {
  T* discarded_gradient;  // receives the state gradient at a reset, which is not propagated
  T** gradient_rows;      // two pointers per gate scratch column
};

template <class T>
class BackwardLoop {
 public:
  BackwardLoop(const typename Layer<T>::Impl& layer, ThreadState<T>& thread_state,
               const BackwardMemory<T>& memory, const Job<T>& job, const TokenArray<T>& input,
               const JobGradients<T>& gradients)
      : layer_(layer),
        thread_state_(thread_state),
        team_(*thread_state.team),
        kernels_(thread_state.kernels),
        time_chunk_(thread_state.time_chunk),
        memory_(memory),
        job_(job),
        input_(input),
        gradients_(gradients),
        program_(job.program),
        arguments_(time_chunk_.make_arguments()) {
    arguments_.gradients[kGateScratch] = arguments_.gradients[kParameters] =
        time_chunk_.values(kGateScratch);
  }

  void run() {
    team_.parallel_for(1, [&](TeamTask) {
      std::fill_n(gradients_.accumulators.vectors, program_.gate_scratch_size, 0);
      if (computes_step_norms())
        std::fill_n(gradients_.accumulators.squared_norms, job_.batch_layout.timestep_count(), 0);
      if (size(job_.sorted_range) > 0) return;
      for (const MatmulOp& matmul : program_.matmuls)
        std::fill_n(get_weight_gradient(matmul), matmul.weight_count(), 0);
    });
    thread_state_.for_each_batch_block(job_.sorted_range,
                                       [&](Range batch_block) { run_batch_block(batch_block); });
  }

 private:
  // The matmuls that propagate a stage's pre-activation gradients to their sources. Each task reads
  // only its own results next, so they run in the same phase as the following pointwise operations.
  struct PendingMatmuls {
    Range matmuls = {};
    Range tokens = {};
    Index step = 0;
  };

  bool computes_step_norms() const { return gradients_.accumulators.squared_norms; }

  void run_batch_block(Range batch_block) {
    const StateBuffers<T> state_buffers{thread_state_.memory.state_buffers,
                                        program_.state_buffer_stride, batch_block.begin};
    const auto get_length = [&](Index sorted_index) {
      return job_.batch_layout.get_length(sorted_index);
    };
    team_.parallel_for([&](TeamTask task) {
      const Range sequences = task.partition({0, size(batch_block)});
      std::fill_n(state_buffers.data + 2 * sequences.begin * state_buffers.stride,
                  2 * size(sequences) * state_buffers.stride, 0);
      thread_state_.load_state({}, job_, state_buffers, task.partition(batch_block), get_length);
    });
    for (Index step = get_length(batch_block.begin) - 1; step >= 0;) {
      const Index first_step = step;
      step = time_chunk_.fill(
          job_, thread_state_.memory.gate_scratch, batch_block, step, -1,
          {time_chunk_.values(kPreviousState), time_chunk_.values(kState),
           time_chunk_.values(kInput), time_chunk_.outputs(), time_chunk_.gradients(kPreviousState),
           time_chunk_.gradients(kState), time_chunk_.gradients(kInput)},
          [&](Index i, Index sorted_index, const Token& token, Index active_count) {
            set_value_pointers(i, token, active_count);
            set_gradient_pointers(i, state_buffers, sorted_index, token);
          });
      if (thread_state_.thread.should_stop(2 * time_chunk_.token_count() * program_.weight_count))
        return;
      run_timesteps(first_step);
      compute_chunk_gradients();
    }
    team_.parallel_for([&](TeamTask task) {
      thread_state_.store_state({}, job_, state_buffers, task.partition(batch_block),
                                [](Index) { return 0; });
    });
  }

  // The time chunk is in reverse time order, so token i + active_count is the previous timestep of
  // token i.
  void set_value_pointers(Index i, const Token& token, Index active_count) {
    const Tape<T>& tape = job_.tape;
    T* const saved = time_chunk_.values(kSavedActivations)[i];
    T* const checkpoint = saved - tape.get_saved_offset(token.step);
    const auto get_recomputed_state = [&](Index n) {
      return thread_state_.memory.recomputed_states + n * program_.state_buffer_stride;
    };
    T* const previous = tape.get_step_in_segment(token.step) == 0
                            ? checkpoint
                            : get_recomputed_state(i + active_count);
    time_chunk_.values(kPreviousState)[i] = token.is_reset ? time_chunk_.zeros() : previous;
    time_chunk_.values(kState)[i] =
        program_.can_recompute ? get_recomputed_state(i) : checkpoint + tape.segment_size();
    time_chunk_.values(kInput)[i] =
        tape.has_input() ? saved + tape.input_offset() : input_.at(token);
  }

  void set_gradient_pointers(Index i, const StateBuffers<T>& state_buffers, Index sorted_index,
                             const Token& token) {
    time_chunk_.gradients(kPreviousState)[i] =
        token.is_reset ? memory_.discarded_gradient
                       : state_buffers.get_previous(sorted_index, token);
    time_chunk_.gradients(kState)[i] = state_buffers.get_next(sorted_index, token);
    time_chunk_.gradients(kInput)[i] = gradients_.input.data ? gradients_.input.at(token) : nullptr;
    const bool has_output =
        !gradients_.last_only || token.step + 1 == job_.batch_layout.get_length(sorted_index);
    time_chunk_.outputs()[i] =
        gradients_.output.data && has_output ? gradients_.output.at(token) : time_chunk_.zeros();
  }

  RowPointers<T> get_gradient_rows(const BufferView& view, Index first_token) const {
    return {arguments_.gradients[view.buffer_kind] + first_token, view.offset};
  }

  // Splits a large batch block into parts of at most kMaxBatchBlockSize sequences, which stay in
  // the cache.
  void run_timesteps(Index first_step) {
    const Range sequences{0, size(time_chunk_.get_step_tokens(time_chunk_.step_count() - 1))};
    const Index part_count = ceil_div(size(sequences), kMaxBatchBlockSize);
    if (!thread_state_.plan.team_splits_batch) {
      for (Index part_index = 0; part_index < part_count; ++part_index)
        run_timesteps(team_, partition_range(sequences, part_index, part_count), first_step);
      return;
    }
    team_.parallel_for(
        min_index(round_up(part_count, team_.size()), thread_state_.plan.chunk_task_count),
        [&](TeamTask task) {
          Team serial_team;
          run_timesteps(serial_team, task.partition(sequences), first_step);
        });
  }

  // `sequences` is relative to the start of the batch block.
  void run_timesteps(Team& team, Range sequences, Index first_step) {
    PendingMatmuls pending;
    for (Index step_index = 0; step_index < time_chunk_.step_count(); ++step_index) {
      const Range tokens = get_step_tokens(sequences, step_index);
      for (auto stage = program_.stages.rbegin(); stage != program_.stages.rend(); ++stage) {
        const auto run_stage_operations = [&](TeamTask task) {
          select_task_range(task, *stage, stage->width, tokens, arguments_);
          run_operations(stage->operations);
        };
        team.parallel_for([&](TeamTask task) {
          run_pending_matmuls(task, pending, tokens);
          if (stage == program_.stages.rbegin())
            begin_timestep(task, sequences, step_index, first_step - step_index);
          if (!stage->needs_all_units) run_stage_operations(task);
        });
        if (stage->needs_all_units) team.parallel_for(run_stage_operations);
        pending = {stage->matmuls, tokens, first_step - step_index};
      }
    }
    team.parallel_for([&](TeamTask task) { run_pending_matmuls(task, pending, {}); });
  }

  Range get_step_tokens(Range sequences, Index step_index) const {
    const Range step_tokens = time_chunk_.get_step_tokens(step_index);
    return {min_index(step_tokens.begin + sequences.begin, step_tokens.end),
            min_index(step_tokens.begin + sequences.end, step_tokens.end)};
  }

  void recompute(TeamTask task, Range sequences, Range steps) {
    // recompute iterates over tokens in reverse, so a single operation can process all timesteps in
    // one call.
    const bool is_single_operation =
        program_.stages.size() == 1 && program_.stages[0].operations.size() == 1;
    if (is_single_operation && !thread_state_.plan.team_splits_batch &&
        size(sequences) < kMinBatchToPrefetch) {
      return recompute_tokens(program_, task,
                              {time_chunk_.get_step_tokens(steps.begin).begin,
                               time_chunk_.get_step_tokens(steps.end - 1).end},
                              arguments_);
    }
    for (Index step_index = steps.end - 1; step_index >= steps.begin; --step_index)
      recompute_tokens(program_, task, get_step_tokens(sequences, step_index), arguments_);
  }

  // Recomputes the states of the tape segment when entering it, and loads the gradient of the
  // output.
  void begin_timestep(TeamTask task, Range sequences, Index step_index, Index step) {
    const Index step_in_segment = job_.tape.get_step_in_segment(step);
    if (program_.can_recompute && (step_index == 0 || step_in_segment + 1 == kCheckpointInterval))
      recompute(task, sequences, {step_index, step_index + step_in_segment + 1});
    const Range tokens = arguments_.tokens = get_step_tokens(sequences, step_index);
    arguments_.units = get_task_units<T>(task, program_.output.width);
    const auto load_output_gradient =
        program_.output.buffer_kind == kState ? kernels_.add_rows : kernels_.copy_rows;
    load_output_gradient({time_chunk_.outputs() + tokens.begin, 0},
                         get_gradient_rows(program_.output, tokens.begin), size(tokens),
                         arguments_.units);
    run_operations(program_.output_operations);
    if (computes_step_norms()) {
      kernels_.copy_rows(get_gradient_rows(program_.state[0], tokens.begin),
                         get_gradient_rows(program_.h_gradient, tokens.begin), size(tokens),
                         arguments_.units);
    }
  }

  void run_operations(const std::vector<Operation>& operations) const {
    for (auto operation = operations.rbegin(); operation != operations.rend(); ++operation) {
      get_pointwise_kernels<T>(*operation).backward(*operation, arguments_);
    }
  }

  // Also prefetches the tape segments and output gradients of the next timesteps.
  void run_pending_matmuls(TeamTask task, const PendingMatmuls& pending, Range next_tokens) const {
    const bool should_prefetch = size(pending.tokens) >= kMinBatchToPrefetch && task.count == 1;
    PrefetchQueue<T> prefetch_queue;
    if (should_prefetch) {
      prefetch_queue = {.requests = {make_tape_prefetch_request(job_.tape, time_chunk_,
                                                                pending.tokens, pending.step,
                                                                /*segment_offset=*/-1),
                                     {{time_chunk_.outputs() + next_tokens.begin, 0},
                                      size(next_tokens),
                                      program_.output.width}},
                        .weights_are_cached = thread_state_.plan.weights_fit_l2};
    }
    for (Index matmul_index = pending.matmuls.begin; matmul_index < pending.matmuls.end;
         ++matmul_index) {
      matmul_transposed(matmul_index, pending.tokens,
                        get_task_units<T>(task, program_.matmuls[matmul_index].source.width),
                        AccumulatorInit::kAccumulate, /*reverse_panel_order=*/pending.step & 1,
                        should_prefetch ? &prefetch_queue : nullptr);
    }
  }

  // Computes the gradient of a matmul's source from the gradient of its destination.
  void matmul_transposed(Index matmul_index, Range tokens, Range units, AccumulatorInit init,
                         bool reverse_panel_order,
                         PrefetchQueue<T>* prefetch_queue = nullptr) const {
    const MatmulOp& matmul = program_.matmuls[matmul_index];
    if (size(tokens) == 0) return;
    job_.weights.matrices[matmul_index].matmul(
        kernels_, {.m = size(tokens),
                   .n_range = units,
                   .lhs = get_gradient_rows(matmul.destination, tokens.begin),
                   .out = get_gradient_rows(matmul.source, tokens.begin),
                   .init = init,
                   .reverse_panel_order = reverse_panel_order,
                   .prefetch_queue = prefetch_queue,
                   .workspace = thread_state_.workspace});
  }

  void compute_chunk_gradients() {
    const WeightGradients<T> weight_gradients(layer_, thread_state_, program_,
                                              /*is_first_layer=*/job_.sublayer < layer_.directions);
    const Index task_count = thread_state_.plan.chunk_task_count;
    // Each task reads all input weights, so use more tasks than threads only if each has enough
    // tokens.
    const bool has_enough_tokens = time_chunk_.token_count() >= task_count * kMaxBatchBlockSize / 2;
    team_.parallel_for(has_enough_tokens ? task_count : team_.size(), [&](TeamTask task) {
      weight_gradients.compute_smoothing_scales(task);
      if (gradients_.input.data) compute_input_gradient(task);
    });
    team_.parallel_for([&](TeamTask task) {
      weight_gradients.pack_inputs(task);
      if (task.index > 0 || !computes_step_norms()) return;
      kernels_.add_squared_norms(get_gradient_rows(program_.h_gradient, 0),
                                 time_chunk_.token_count(), program_.output.width,
                                 time_chunk_.time_indices(), gradients_.accumulators.squared_norms);
    });
    const AccumulatorInit init = std::exchange(has_weight_gradients_, true)
                                     ? AccumulatorInit::kAccumulate
                                     : AccumulatorInit::kZero;
    team_.parallel_for(task_count, [&](TeamTask task) {
      weight_gradients.accumulate(task, gradients_.accumulators.matrices, init,
                                  memory_.gradient_rows);
      for (const BufferView& view : program_.vector_views) {
        kernels_.sum_rows(thread_state_.memory.gate_scratch + view.offset,
                          program_.gate_scratch_size, time_chunk_.token_count(),
                          weight_gradients.get_task_columns(task, view),
                          gradients_.accumulators.vectors + view.offset);
      }
    });
  }

  void compute_input_gradient(TeamTask task) const {
    const Range tokens{0, time_chunk_.token_count()};
    const BufferView& first_source = program_.matmuls[program_.input_matmuls.begin].source;
    const Index width = first_source.width;
    // Partition by tokens if the input has too few columns for all tasks, or if the GEMM is
    // quantized, where each task would otherwise quantize all tokens.
    const bool is_quantized =
        job_.weights.matrices[program_.input_matmuls.begin].gemm->values_per_element > 1;
    const bool splits_units =
        width >= 2 * task.count * kernels_.panel_width &&
        !(is_quantized && size(tokens) >= task.count * kMaxBatchBlockSize / 2);
    for (Index matmul_index = program_.input_matmuls.begin;
         matmul_index < program_.input_matmuls.end; ++matmul_index) {
      // The matmuls read either the same input features, or disjoint ranges of equal width.
      const bool accumulates = matmul_index > program_.input_matmuls.begin &&
                               program_.matmuls[matmul_index].source.offset == first_source.offset;
      matmul_transposed(matmul_index, splits_units ? tokens : task.partition(tokens),
                        splits_units ? get_task_units<T>(task, width) : Range{0, width},
                        accumulates ? AccumulatorInit::kAccumulate : AccumulatorInit::kZero,
                        /*reverse_panel_order=*/false);
    }
  }

  T* get_weight_gradient(const MatmulOp& matmul) const {
    return gradients_.accumulators.matrices[matmul.parameter] +
           matmul.first_row * matmul.source.width;
  }

  const typename Layer<T>::Impl& layer_;
  ThreadState<T>& thread_state_;
  Team& team_;
  const KernelTable<T>& kernels_;
  TimeChunk<T>& time_chunk_;
  const BackwardMemory<T>& memory_;
  const Job<T>& job_;
  TokenArray<T> input_;  // read only if the tape does not store the input
  const JobGradients<T>& gradients_;
  const Program& program_;
  PointwiseArguments<T> arguments_;
  bool has_weight_gradients_ = false;  // if false, the next time chunk overwrites them
};

}  // namespace fastlstm
