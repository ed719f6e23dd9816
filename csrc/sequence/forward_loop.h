// The forward time loop. It runs one job, by batch block and then by time chunk.
#pragma once

#include "platform/prefetch.h"
#include "sequence/thread_state.h"

namespace fastlstm {

template <class T>
class ForwardLoop {
 public:
  ForwardLoop(ThreadState<T>& thread_state, const Job<T>& job, Range steps,
              const TokenArray<T>& input, const TokenArray<T>& output)
      : thread_state_(thread_state),
        kernels_(thread_state.kernels),
        time_chunk_(thread_state.time_chunk),
        job_(job),
        program_(job.program),
        steps_(steps),
        input_(input),
        output_(output),
        arguments_(time_chunk_.make_arguments()) {}

  void run() {
    const Range active =
        job_.batch_layout.get_active_range(job_.sorted_range, steps_.begin, job_.sorted_range.end);
    thread_state_.for_each_batch_block(active, [&](Range batch_block) {
      state_buffers_ = {thread_state_.memory.state_buffers, program_.state_buffer_stride,
                        batch_block.begin, job_.tape};
      if (thread_state_.plan.pipelines_input_gemm) return run_with_pipelined_input(batch_block);
      run_batch_block(batch_block);
    });
  }

 private:
  void run_batch_block(Range batch_block) {
    for (Index step = steps_.begin; step < get_end_step(batch_block.begin);) {
      const Index first_step = step;
      step = fill_time_chunk(batch_block, step, thread_state_.memory.gate_scratch);
      if (thread_state_.thread.should_stop(time_chunk_.token_count() * program_.weight_count))
        return;
      thread_state_.team->parallel_for([&](TeamTask task) {
        if (first_step == steps_.begin) load_state(task, batch_block);
        run_input_matmuls(task);
      });
      run_timesteps(*thread_state_.team, batch_block, first_step);
    }
  }

  // In each phase, task 0 runs the timesteps of a time chunk while task 1 runs the input GEMM of
  // the next one. The gate scratch is double-buffered.
  void run_with_pipelined_input(Range sequence) {
    const Index chunk_steps = thread_state_.plan.chunk_tokens;
    const Index chunk_count = ceil_div(get_end_step(sequence.begin) - steps_.begin, chunk_steps);
    for (Index phase = 0; phase <= chunk_count; ++phase) {
      if (thread_state_.thread.should_stop(chunk_steps * program_.weight_count)) return;
      thread_state_.team->parallel_for(2, [&](TeamTask task) {
        const bool is_input_task = task.index == 1;
        const Index chunk_index = is_input_task ? phase : phase - 1;
        if (chunk_index < 0) return load_state({}, sequence);
        if (chunk_index == chunk_count) return;
        const Index first_step = steps_.begin + chunk_index * chunk_steps;
        fill_time_chunk(sequence, first_step,
                        thread_state_.memory.gate_scratch +
                            chunk_index % 2 * chunk_steps * program_.gate_scratch_size);
        if (is_input_task) return run_input_matmuls({});
        Team serial_team;
        run_timesteps(serial_team, sequence, first_step);
      });
    }
  }

  Index get_end_step(Index sorted_index) const {
    return min_index(steps_.end, job_.batch_layout.get_length(sorted_index));
  }
  void load_state(TeamTask task, Range batch_block) {
    thread_state_.load_state(task, job_, state_buffers_, batch_block,
                             [&](Index) { return steps_.begin; });
  }
  void store_state(TeamTask task, Range batch_block) {
    thread_state_.store_state(task, job_, state_buffers_, batch_block,
                              [&](Index sorted_index) { return get_end_step(sorted_index); });
  }

  // Returns the first timestep that was not added.
  Index fill_time_chunk(Range batch_block, Index step, T* gate_scratch) {
    const auto set_pointers = [&](Index i, Index sorted_index, const Token& token, Index) {
      time_chunk_.values(kPreviousState)[i] =
          token.is_reset ? time_chunk_.zeros() : state_buffers_.get_previous(sorted_index, token);
      time_chunk_.values(kState)[i] = state_buffers_.get_next(sorted_index, token);
      time_chunk_.outputs()[i] = output_.at(token);
      time_chunk_.values(kInput)[i] = input_.at(token);
    };
    return time_chunk_.fill(job_, gate_scratch, batch_block, step, get_end_step(batch_block.begin),
                            {time_chunk_.values(kPreviousState), time_chunk_.values(kState),
                             time_chunk_.outputs(), time_chunk_.values(kInput)},
                            set_pointers);
  }

  void run_input_matmuls(TeamTask task) {
    const Range input_prefix = get_prefix_range(program_.input_width(), kInputPrefetchLines);
    for (Index i = 0; i < time_chunk_.token_count(); ++i)
      prefetch_for_read(time_chunk_.values(kInput)[i], input_prefix);
    run_matmuls(task, program_.input_matmuls, {0, time_chunk_.token_count()},
                /*reverse_panel_order=*/false);
    if (!job_.tape.has_input()) return;
    const Range tokens = task.partition({0, time_chunk_.token_count()});
    kernels_.copy_rows(
        {time_chunk_.values(kInput) + tokens.begin, 0},
        {time_chunk_.values(kSavedActivations) + tokens.begin, job_.tape.input_offset()},
        size(tokens), {0, program_.input_width()});
  }

  // Stores the state after the last timestep, in the same phase if the last stage is partitioned by
  // hidden units.
  void run_timesteps(Team& team, Range batch_block, Index first_step) {
    const Stage& last_stage = program_.stages.back();
    const auto store_final_state = [&](TeamTask task) { store_state(task, batch_block); };
    for (Index step_index = 0; step_index < time_chunk_.step_count(); ++step_index) {
      const Index step = first_step + step_index;
      for (const Stage& stage : program_.stages) {
        const bool is_last = &stage == &last_stage && step + 1 == get_end_step(batch_block.begin);
        team.parallel_for([&](TeamTask task) {
          run_stage(task, stage, time_chunk_.get_step_tokens(step_index), step);
          if (is_last && !stage.needs_all_units) store_final_state(task);
        });
        if (is_last && stage.needs_all_units) team.parallel_for(store_final_state);
      }
    }
  }

  void run_stage(TeamTask task, const Stage& stage, Range tokens, Index step) {
    if (&stage == &program_.stages.front()) {
      if (thread_state_.plan.thread_count() > 1) prefetch_shared_lines(task, tokens);
      fill_prefetch_queue(task, tokens, step);
    }
    run_matmuls(task, stage.matmuls, tokens, /*reverse_panel_order=*/step & 1,
                prefetch_queue_ ? &*prefetch_queue_ : nullptr);
    select_task_range(task, stage, stage.width, tokens, arguments_);
    run_operations(stage.operations);
    if (&stage != &program_.stages.back()) return;
    select_task_range(task, stage, program_.output.width, tokens, arguments_);
    run_operations(program_.output_operations);
    kernels_.copy_rows(time_chunk_.values(program_.output, arguments_.tokens.begin),
                       {time_chunk_.outputs() + arguments_.tokens.begin, 0},
                       size(arguments_.tokens), arguments_.units);
  }

  // Queues the outputs of this timestep and the next tape segments for prefetching.
  void fill_prefetch_queue(TeamTask task, Range tokens, Index step) {
    if (size(tokens) < kMinBatchToPrefetch || task.count > 1) return prefetch_queue_.reset();
    prefetch_queue_ = {
        .requests =
            {make_tape_prefetch_request(job_.tape, time_chunk_, tokens, step, /*segment_offset=*/1),
             {{time_chunk_.outputs() + tokens.begin, 0}, size(tokens), program_.output.width}},
        .weights_are_cached = thread_state_.plan.weights_fit_l2};
  }

  void run_matmuls(TeamTask task, Range matmuls, Range tokens, bool reverse_panel_order,
                   PrefetchQueue<T>* prefetch_queue = nullptr) const {
    for (Index matmul_index = matmuls.begin; matmul_index < matmuls.end; ++matmul_index) {
      const MatmulOp& matmul = program_.matmuls[matmul_index];
      job_.weights.matrices[matmul_index].matmul(
          kernels_, {.m = size(tokens),
                     .n_range = get_column_range(matmul.destination,
                                                 get_task_units<T>(task, matmul.destination.width),
                                                 kernels_.lanes),
                     .lhs = time_chunk_.values(matmul.source, tokens.begin),
                     .out = time_chunk_.values(matmul.destination, tokens.begin),
                     .init = matmul.initializes_with_bias ? AccumulatorInit::kBias
                                                          : AccumulatorInit::kAccumulate,
                     .bias = job_.weights.vector_parameters + matmul.destination.offset,
                     .reverse_panel_order = reverse_panel_order,
                     .prefetch_queue = prefetch_queue,
                     .workspace = thread_state_.workspace});
    }
  }

  void run_operations(const std::vector<Operation>& operations) const {
    for (const Operation& operation : operations)
      get_pointwise_kernels<T>(operation).forward(operation, arguments_);
  }

  // The hardware prefetcher fetches the rest of a long row.
  static constexpr Index kInputPrefetchLines = 16;
  static constexpr Index kOutputPrefetchLines = 4;
  static Range get_prefix_range(Index width, Index line_count) {
    return {0, min_index(width, line_count * kCacheLineBytes / Index(sizeof(T)))};
  }

  // Prefetches cache lines that another core owns, so that the transfers overlap with the GEMMs.
  void prefetch_shared_lines(TeamTask task, Range tokens) const {
    constexpr Index kMaxPrefetchedSequences = 8;
    if (thread_state_.plan.pipelines_input_gemm) {
      // The other thread wrote the next timestep's pre-activations.
      if (tokens.end < time_chunk_.token_count()) {
        prefetch_for_write(time_chunk_.values(kGateScratch)[tokens.end],
                           {0, program_.gate_scratch_size});
      }
      return;
    }
    // If threads write adjacent rows, each core's hardware prefetcher pulls in the other's cache
    // lines.
    if (task.count == 1) {
      for (Index i = tokens.begin; i < tokens.end; ++i) {
        prefetch_for_write(time_chunk_.outputs()[i],
                           get_prefix_range(program_.output.width, kOutputPrefetchLines));
      }
      return;
    }
    if (size(tokens) > kMaxPrefetchedSequences) return;
    const BufferView& h = program_.state.front();
    const BufferView& preactivations = program_.matmuls.front().destination;
    for (Index i = tokens.begin; i < tokens.end; ++i) {
      prefetch_for_read(time_chunk_.values(kPreviousState)[i] + h.offset, {0, h.width});
      for (const BufferView& state_view : program_.state) {
        prefetch_for_write(time_chunk_.values(kState)[i] + state_view.offset,
                           get_task_units<T>(task, state_view.width));
      }
      prefetch_for_write(time_chunk_.outputs()[i], get_task_units<T>(task, h.width));
      prefetch_for_write(
          time_chunk_.values(kGateScratch)[i] + preactivations.offset,
          get_column_range(preactivations, get_task_units<T>(task, preactivations.width),
                           kernels_.lanes));
    }
  }

  ThreadState<T>& thread_state_;
  const KernelTable<T>& kernels_;
  TimeChunk<T>& time_chunk_;
  const Job<T>& job_;
  const Program& program_;
  Range steps_;
  TokenArray<T> input_;
  TokenArray<T> output_;
  StateBuffers<T> state_buffers_ = {};
  PointwiseArguments<T> arguments_;
  std::optional<PrefetchQueue<T>> prefetch_queue_;
};

}  // namespace fastlstm
