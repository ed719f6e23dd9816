// The per-thread state and the task partitioning that both time loops use.
#pragma once

#include "runtime/parallel.h"
#include "sequence/time_chunk.h"

namespace fastlstm {

// The memory that a team shares, sized for the largest layer.
template <class T>
struct TeamMemory {
  TaskState* task_states;  // of the team's phases
  T* gate_scratch;         // one per token of a time chunk; doubled if pipelines_input_gemm
  T* state_buffers;        // two per sequence of a batch block
  T* recomputed_states;    // backward only: one state buffer per token of a time chunk
  // Backward only: the packed rhs of the weight gradient GEMMs, and its smoothing scales.
  T* packed_inputs;
};

template <class T>
Range get_task_units(TeamTask task, Index width) {
  return partition_units(width, sizeof(T), task.index, task.count);
}

// Sets the tokens and units of `arguments` to the task's part of `stage`, for an operand of `width`
// units.
template <class T>
void select_task_range(TeamTask task, const Stage& stage, Index width, Range tokens,
                       PointwiseArguments<T>& arguments) {
  arguments.tokens = stage.needs_all_units ? task.partition(tokens) : tokens;
  arguments.units = stage.needs_all_units ? Range{0, width} : get_task_units<T>(task, width);
}

// One thread's team and scratch memory during a call.
template <class T>
struct ThreadState {
  const KernelTable<T>& kernels;
  const ExecutionPlan& plan;
  Thread& thread;
  Team* team;
  TeamMemory<T> memory;
  TimeChunk<T> time_chunk;
  void* workspace;

  template <class Body>
  void for_each_batch_block(Range sorted_range, Body body) const {
    if (size(sorted_range) == 0) return;
    const Index batch_block_count = size(sorted_range) <= plan.batch_block_size
                                        ? 1
                                        : ceil_div(size(sorted_range), plan.batch_block_size);
    for (Index block_index = 0; block_index < batch_block_count && !thread.is_interrupted();
         ++block_index) {
      body(partition_range(sorted_range, block_index, batch_block_count));
    }
  }

  // load_state and store_state copy the task's hidden units between job.state and each sequence's
  // state buffer after get_completed_steps(sorted_index) timesteps.
  template <class GetCompletedSteps>
  void load_state(TeamTask task, const Job<T>& job, const StateBuffers<T>& state_buffers,
                  Range batch_block, GetCompletedSteps get_completed_steps) const {
    copy_state</*IsLoad=*/true>(task, job, *job.state, state_buffers, batch_block,
                                get_completed_steps);
    if (job.state->backup)
      copy_state</*IsLoad=*/false>(task, job, *job.state->backup, state_buffers, batch_block,
                                   get_completed_steps);
  }
  template <class GetCompletedSteps>
  void store_state(TeamTask task, const Job<T>& job, const StateBuffers<T>& state_buffers,
                   Range batch_block, GetCompletedSteps get_completed_steps) const {
    copy_state</*IsLoad=*/false>(task, job, *job.state, state_buffers, batch_block,
                                 get_completed_steps);
  }

  template <bool IsLoad, class GetCompletedSteps>
  void copy_state(TeamTask task, const Job<T>& job, const StateView<T>& state,
                  const StateBuffers<T>& state_buffers, Range batch_block,
                  GetCompletedSteps get_completed_steps) const {
    T* state_rows[kMaxBatchBlockSize];
    T* buffer_rows[kMaxBatchBlockSize];
    for (std::size_t component = 0; component < job.program.state.size(); ++component) {
      const BufferView& view = job.program.state[component];
      for (Index first_index = batch_block.begin; first_index < batch_block.end;
           first_index += kMaxBatchBlockSize) {
        const Index count = min_index(kMaxBatchBlockSize, batch_block.end - first_index);
        for (Index n = 0; n < count; ++n) {
          const Index sorted_index = first_index + n;
          const Index batch_index = job.batch_layout.to_batch_index(sorted_index);
          state_rows[n] = state.at(component, view.width, job.sublayer, batch_index);
          buffer_rows[n] =
              state_buffers.at(get_completed_steps(sorted_index), sorted_index, batch_index,
                               job.batch_layout.get_token_offset(batch_index)) +
              view.offset;
        }
        kernels.copy_rows({IsLoad ? state_rows : buffer_rows, 0},
                          {IsLoad ? buffer_rows : state_rows, 0}, count,
                          get_task_units<T>(task, view.width));
      }
    }
  }
};

// Returns the kernels of `operation` for the type T.
template <class T>
const PointwiseKernels<T>& get_pointwise_kernels(const Operation& operation) {
  if constexpr (std::is_same_v<T, float>) {
    return operation.float32;
  } else {
    return operation.float64;
  }
}

// Recomputes the state buffers of `tokens`. A task reads only the units that it has written, so no
// barrier is needed.
template <class T>
void recompute_tokens(const Program& program, TeamTask task, Range tokens,
                      PointwiseArguments<T>& arguments) {
  for (const Stage& stage : program.stages) {
    select_task_range(task, stage, stage.width, tokens, arguments);
    for (const Operation& operation : stage.operations)
      get_pointwise_kernels<T>(operation).recompute(operation, arguments);
  }
}

}  // namespace fastlstm
