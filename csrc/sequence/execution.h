// One forward or backward pass over a batch: its layout, plan and scratch memory, and the
// distribution of its jobs to threads.
#pragma once

#include <new>
#include <stdexcept>

#include "platform/cpu.h"
#include "platform/prefetch.h"
#include "sequence/thread_state.h"

namespace fastlstm {

// Throws std::invalid_argument for the errors that are detectable without the array sizes.
template <class T>
void validate_call(const Layer<T>& layer, const Call<T>& call, const State<T>& state) {
  const Batch& batch = call.batch;
  if (batch.steps < 0 || batch.rows < 0) {
    throw std::invalid_argument("batch.steps is " + std::to_string(batch.steps) +
                                " and batch.rows is " + std::to_string(batch.rows) +
                                ", expected both to be at least 0");
  }
  if (batch.end_to_end && (batch.mask.data || batch.reset.data)) {
    throw std::invalid_argument(
        "batch.mask and batch.reset must be null when batch.end_to_end is true");
  }
  if (call.training && !call.tape)
    throw std::invalid_argument("call.tape is null, expected a tape because call.training is true");
  if (batch.rows > 0 && (!state.h || (!state.c && layer.c_size() > 0))) {
    throw std::invalid_argument(
        state.h ? "state.c is null, expected an array of shape (sublayers, batch.rows, c_size)"
                : "state.h is null, expected an array of shape (sublayers, batch.rows, h_size)");
  }
}

template <class T>
class Execution {
  Context::Impl& context_;
  const Call<T>& call_;
  const PackedWeights<T>& weights_;
  const StateView<T>& state_;
  Pass pass_;
  ThreadCosts costs_;
  TeamMemory<T>* memory_ = nullptr;  // indexed by team

 public:
  const typename Layer<T>::Impl& layer;
  const BatchLayout batch_layout;
  const ProgramSet& programs;
  const ExecutionPlan plan;

  Execution(Context::Impl& context, const Layer<T>& public_layer, const PackedWeights<T>& weights,
            const Call<T>& call, const StateView<T>& state, Pass pass)
      : context_(context),
        call_(call),
        weights_(weights),
        state_(state),
        pass_(pass),
        layer(public_layer.impl()),
        batch_layout(call.batch, context.scratch),
        programs(select_programs(layer, call, batch_layout)),
        plan(choose_plan()) {}

  // Runs body(thread_state) on each thread. All memory is allocated before the threads start.
  template <class Body>
  void run(Index packed_input_size, Body body) {
    Arena& scratch = context_.scratch;
    const bool recomputes = pass_ == Pass::kBackward && programs[0].can_recompute;
    memory_ = scratch.allocate<TeamMemory<T>>(plan.team_count);
    for (int team = 0; team < plan.team_count; ++team) {
      memory_[team] = {
          .task_states = allocate_task_states(
              scratch, plan.team_count > 1 && plan.team_size > 1 ? plan.chunk_task_count : 0),
          .gate_scratch = scratch.allocate<T>(plan.pipelines_input_gemm ? 2 : 1, plan.chunk_tokens,
                                              programs.max_gate_scratch_size),
          .state_buffers =
              scratch.allocate<T>(2, plan.batch_block_size, programs.max_state_buffer_size),
          .recomputed_states = scratch.allocate<T>(recomputes ? plan.chunk_tokens : 0,
                                                   programs.max_state_buffer_size),
          .packed_inputs = scratch.allocate<T>(packed_input_size)};
    }
    // The zero buffer is read only at resets and for absent gradients.
    const bool reads_zeros = batch_layout.has_resets() || pass_ == Pass::kBackward;
    auto* time_chunks = scratch.allocate<TimeChunk<T>>(plan.thread_count());
    for (int thread = 0; thread < plan.thread_count(); ++thread) {
      new (time_chunks + thread) TimeChunk<T>(
          plan.chunk_tokens, reads_zeros ? programs.max_state_buffer_size : 0, scratch);
    }
    char* const workspaces = scratch.allocate<char>(plan.thread_count(), kWorkspaceBytes);

    context_.last_plan = plan;
    run_threads(context_, plan.thread_count(), max_index(job_count(), plan.chunk_task_count),
                [&](Thread& thread) {
                  // The calling thread has just written these objects, so overlap their cross-core
                  // transfers.
                  prefetch_for_read(reinterpret_cast<const char*>(this), {0, sizeof(*this)});
                  prefetch_for_read(reinterpret_cast<const char*>(time_chunks + thread.index()),
                                    {0, sizeof(*time_chunks)});
                  prefetch_for_read(reinterpret_cast<const char*>(&call_), {0, sizeof(call_)});
                  prefetch_for_read(reinterpret_cast<const char*>(&state_), {0, sizeof(state_)});
                  Team subteam;
                  ThreadState<T> thread_state{
                      .kernels = layer.kernels,
                      .plan = plan,
                      .thread = thread,
                      .team = plan.team_count == 1 ? &thread.get_global_team() : &subteam,
                      .memory = memory_[thread.index() / plan.team_size],
                      .time_chunk = time_chunks[thread.index()],
                      .workspace = workspaces + thread.index() * kWorkspaceBytes};
                  body(thread_state);
                });
    if ((costs_.threads > 1 || costs_.is_contended) && plan.thread_count() == 1)
      context_.contention_monitor.record_call_end();
  }

  Index job_count() const { return layer.directions * plan.shard_count; }

  Job<T> make_job(Index stacked_layer, Index job_index) const {
    const Index direction = job_index >= plan.shard_count;
    Job<T> job = Job<T>::create(layer, call_, batch_layout, stacked_layer, direction);
    job.weights = weights_.sublayers[job.sublayer];
    job.state = &state_;
    job.shard = job_index - direction * plan.shard_count;
    job.sorted_range = batch_layout.get_shard_range(job.shard, plan.shard_count);
    return job;
  }

  // Calls body(job) for the jobs of `stacked_layer` that this thread claims, and waits for all
  // other jobs.
  template <class Body>
  void run_jobs(ThreadState<T>& thread_state, Index stacked_layer, Body body) const {
    const auto run_job = [&](Index job_index) { body(make_job(stacked_layer, job_index)); };
    if (plan.team_size == 1) return thread_state.thread.parallel_for(job_count(), run_job);
    const auto run_team_jobs = [&](Index team) {
      const Range job_range = partition_range({0, job_count()}, team, plan.team_count);
      for (Index job_index = job_range.begin; job_index < job_range.end; ++job_index)
        run_job(job_index);
    };
    if (plan.team_count == 1) return run_team_jobs(0);
    Team& global_team = thread_state.thread.get_global_team();
    global_team.parallel_for_teams(
        plan.team_count, thread_state.thread.index() / plan.team_size, [&](Index team) {
          // Restart the subteam's phase counter for each layer, since a member may have missed the
          // previous layer.
          constexpr int kPhaseBits = 40;
          thread_state.memory = memory_[team];
          *thread_state.team = {thread_state.thread, thread_state.memory.task_states,
                                thread_state.thread.index() % plan.team_size, plan.team_size,
                                global_team.phase() << kPhaseBits};
          run_team_jobs(team);
        });
  }

  // Allocates the buffer between two stacked layers, for `steps` timesteps of each sequence.
  TokenArray<T> allocate_layer_buffer(Index steps, Index width) const {
    const Index stride = round_up(width, kCacheLineBytes / sizeof(T));
    const auto time_key = layer.directions == 1 ? &Token::step : &Token::position;
    if (steps < batch_layout.max_length()) {
      return {context_.scratch.allocate<T>(batch_layout.batch_size(), steps, stride), stride,
              steps * stride, time_key};
    }
    return {.data = context_.scratch.allocate<T>(batch_layout.token_count(), stride),
            .time_stride = stride,
            .batch_stride = stride,
            .time_key = time_key,
            .batch_key = &Token::token_offset};
  }

  // Writes zeros at the padded and masked timesteps.
  void zero_padding(Thread& thread, const TokenArray<T>& array, Index width) const {
    if (array.is_packed() || !batch_layout.has_padding()) return;
    thread.parallel_for(plan.thread_count(), [&](Index task_index) {
      for (Index sorted_index = task_index; sorted_index < batch_layout.batch_size();
           sorted_index += plan.thread_count()) {
        batch_layout.for_each_padded_timestep(sorted_index, [&](Index time) {
          std::fill_n(array.at(time, batch_layout.to_batch_index(sorted_index)), width, 0);
        });
      }
    });
  }

  // Zeroes the final state, or its gradient, of the sequences that end with a reset.
  void apply_final_resets() const {
    if (!batch_layout.has_resets()) return;
    const std::vector<BufferView>& state_views = programs[0].state;
    for (Index sublayer = 0; sublayer < layer.sublayers; ++sublayer) {
      const bool is_reverse = layer.is_reverse(sublayer % layer.directions);
      for (Index sorted_index = 0; sorted_index < batch_layout.batch_size(); ++sorted_index) {
        for (std::size_t i = 0;
             i < state_views.size() && batch_layout.ends_with_reset(sorted_index, is_reverse);
             ++i) {
          std::fill_n(state_.at(i, state_views[i].width, sublayer,
                                batch_layout.to_batch_index(sorted_index)),
                      state_views[i].width, 0);
        }
      }
    }
  }

 private:
  ExecutionPlan choose_plan() {
    const Workload workload{.batch_size = batch_layout.active_batch_size(),
                            .max_length = batch_layout.max_length(),
                            .token_count = batch_layout.token_count(),
                            .direction_count = layer.directions,
                            .layer_count = layer.config.num_layers,
                            .hidden_size = layer.config.hidden_size,
                            .stage_count = Index(programs[0].stages.size()),
                            .gate_scratch_size = programs.max_gate_scratch_size,
                            .segment_steps = get_segment_steps(programs[0]),
                            .input_weight_count = weights_.input_elements / layer.sublayers,
                            .recurrent_weight_count = weights_.recurrent_elements / layer.sublayers,
                            .element_bytes = sizeof(T),
                            .lanes = layer.kernels.lanes,
                            .is_backward = pass_ == Pass::kBackward,
                            .values_per_element = weights_.values_per_element};
    const bool is_too_small = !may_use_threads(workload);
    if (context_.thread_costs_override || !is_too_small) costs_ = context_.get_thread_costs();
    ExecutionPlan result =
        make_plan(workload, {costs_, get_cpu_info().l2_bytes, get_cpu_info().speed});
    result.is_too_small_for_threads = is_too_small;
    result.is_contended = costs_.is_contended;
    return result;
  }
};

}  // namespace fastlstm
