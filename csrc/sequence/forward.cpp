// The forward pass through all layers.
#include "sequence/forward.h"

#include "sequence/execution.h"
#include "sequence/forward_loop.h"

namespace fastlstm {
namespace {

template <class T>
class ForwardPass {
 public:
  ForwardPass(Context::Impl& context, const Layer<T>& layer, const PackedWeights<T>& weights,
              const Call<T>& call, const TokenArray<T>& x, const TokenArray<T>& y,
              const StateView<T>& state)
      : execution_(context, layer, weights, call, state, Pass::kForward),
        batch_layout_(execution_.batch_layout),
        x_(x),
        y_(y),
        last_only_(call.last_only),
        layer_count_(execution_.layer.config.num_layers),
        output_size_(execution_.layer.directions * execution_.layer.h_size),
        is_pipeline_(execution_.plan.pipeline_block_steps > 0),
        layer_time_block_(is_pipeline_ ? execution_.plan.pipeline_block_steps
                                       : choose_layer_time_block()),
        block_count_(layer_time_block_ ? ceil_div(batch_layout_.max_length(), layer_time_block_)
                                       : 0) {
    // Sequential layers alternate between two buffers. In a pipeline, each layer's output is
    // double-buffered.
    const Index buffer_count =
        is_pipeline_ ? 2 * (layer_count_ - 1) : min_index(2, layer_count_ - 1);
    layer_buffers_ = context.scratch.allocate<TokenArray<T>>(buffer_count);
    for (Index i = 0; i < buffer_count; ++i)
      layer_buffers_[i] = execution_.allocate_layer_buffer(layer_time_block_, output_size_);
  }

  void run() {
    for (Index sorted_index = batch_layout_.active_batch_size();
         last_only_ && sorted_index < batch_layout_.batch_size(); ++sorted_index) {
      std::fill_n(y_.at(0, batch_layout_.to_batch_index(sorted_index)), output_size_, 0);
    }
    execution_.run(0, [&](ThreadState<T>& thread_state) {
      if (!last_only_) execution_.zero_padding(thread_state.thread, y_, output_size_);
      if (is_pipeline_) return run_pipeline(thread_state);
      for (Index block_index = 0;
           block_index < block_count_ && !thread_state.thread.is_interrupted(); ++block_index) {
        for (Index layer = 0; layer < layer_count_; ++layer) {
          execution_.run_jobs(thread_state, layer, [&](const Job<T>& job) {
            run_job(thread_state, job, layer, block_index);
          });
        }
      }
    });
    execution_.apply_final_resets();
  }

 private:
  // A unidirectional stack runs one block of timesteps through all layers at a time, so that the
  // buffers between layers stay in the cache and do not grow with the sequence length.
  Index choose_layer_time_block() const {
    constexpr Index kMaxBlockElements = 128 << 10;
    constexpr Index kMinBlockSteps = 64;
    if (layer_count_ == 1 || execution_.layer.directions == 2) return batch_layout_.max_length();
    const Index cached_steps =
        kMaxBlockElements / max_index(1, batch_layout_.batch_size() * output_size_);
    return min_index(batch_layout_.max_length(), max_index(kMinBlockSteps, cached_steps));
  }

  // Each task runs a range of layers, one layer time block behind the preceding task.
  void run_pipeline(ThreadState<T>& thread_state) const {
    const Index task_count = execution_.plan.team_count;
    for (Index phase = 0;
         phase < block_count_ + task_count - 1 && !thread_state.thread.is_interrupted(); ++phase) {
      thread_state.thread.parallel_for(task_count, [&](Index task_index) {
        const Index block_index = phase - task_index;
        if (block_index < 0 || block_index >= block_count_) return;
        const Range layer_range = partition_range({0, layer_count_}, task_index, task_count);
        for (Index layer = layer_range.begin; layer < layer_range.end; ++layer) {
          run_job(thread_state, execution_.make_job(layer, 0), layer, block_index);
        }
      });
    }
  }

  TokenArray<T> get_layer_output(Index layer, Index block_index) const {
    if (layer + 1 == layer_count_) return y_;
    TokenArray<T> array = layer_buffers_[is_pipeline_ ? 2 * layer + block_index % 2 : layer % 2];
    array.first_step = block_index * layer_time_block_;
    return array;
  }

  void run_job(ThreadState<T>& thread_state, const Job<T>& job, Index layer,
               Index block_index) const {
    const TokenArray<T> input = layer == 0 ? x_ : get_layer_output(layer - 1, block_index);
    const TokenArray<T> output = get_layer_output(layer, block_index)
                                     .offset_by_features(job.direction * execution_.layer.h_size);
    ForwardLoop<T>(thread_state, job,
                   {block_index * layer_time_block_, (block_index + 1) * layer_time_block_}, input,
                   output)
        .run();
  }

  Execution<T> execution_;
  const BatchLayout& batch_layout_;
  TokenArray<T> x_;
  TokenArray<T> y_;
  bool last_only_;
  Index layer_count_;
  Index output_size_;
  bool is_pipeline_;
  Index layer_time_block_;  // in timesteps
  Index block_count_;
  TokenArray<T>* layer_buffers_;
};

// Inference runs a large batch through all layers one micro-batch at a time, so that the scratch
// memory does not grow with the batch size.
template <class T>
Index count_micro_batches(const Context::Impl& context, const Config& config, const Call<T>& call) {
  constexpr Index kSequencesPerThread = 4 * kMaxBatchBlockSize;
  constexpr Index kMinTokens = 16 << 10;
  const Batch& batch = call.batch;
  const bool has_per_sequence_scratch =
      config.num_layers > 1 || batch.mask.data || batch.reset.data;
  if (call.tape || !has_per_sequence_scratch || batch.rows <= kSequencesPerThread) return 1;
  return ceil_div(batch.rows, max_index(kSequencesPerThread * context.get_thread_costs().threads,
                                        kMinTokens / max_index(1, batch.steps)));
}

Batch select_sequences(Batch batch, Range range) {
  batch.rows = size(range);
  if (batch.lengths) batch.lengths += range.begin;
  if (batch.mask.data) batch.mask.data += range.begin * batch.mask.row_stride;
  if (batch.reset.data) batch.reset.data += range.begin * batch.reset.row_stride;
  return batch;
}

}  // namespace

template <class T>
void run_forward_pass(Context::Impl& context, const Weights<T>& weights, const Call<T>& call,
                      Sequence<const T> x, Sequence<T> y, StateView<T> state) {
  const Layer<T>& layer = weights.impl().layer;
  validate_call(layer, call, state.state);
  context.begin_call();
  if (call.tape) Tape<T>::initialize(call.tape);
  if (state.backup) context.interrupt.disable_for_call();
  const PackedWeights<T> packed = get_packed_weights(context, weights, Pass::kForward, call.batch);
  const Arena::Mark weights_end = context.scratch.mark();
  auto input = TokenArray<T>::create(x, call.batch);
  auto output = TokenArray<T>::create(y, call.batch, call.last_only);
  const Index micro_batch_count =
      state.backup ? 1 : count_micro_batches(context, layer.impl().config, call);
  for (Index micro_batch = 0; micro_batch < micro_batch_count; ++micro_batch) {
    Call<T> micro_call = call;
    micro_call.batch = select_sequences(
        call.batch, partition_range({0, call.batch.rows}, micro_batch, micro_batch_count));
    context.scratch.rewind(weights_end);
    ForwardPass<T>(context, layer, packed, micro_call, input, output, state).run();
    input = input.skip_sequences(micro_call.batch);
    output = output.skip_sequences(micro_call.batch);
    state.first_index += micro_call.batch.rows;
  }
}

template <class T>
void forward(Context& context, const Weights<T>& weights, const Call<T>& call, Sequence<const T> x,
             Sequence<T> y, State<T> state) {
  run_forward_pass(context.impl(), weights, call, x, y, {state, call.batch.rows});
}

#define FASTLSTM_INSTANTIATE(T)                                                         \
  template void run_forward_pass(Context::Impl&, const Weights<T>&, const Call<T>&,     \
                                 Sequence<const T>, Sequence<T>, StateView<T>);         \
  template void forward(Context&, const Weights<T>&, const Call<T>&, Sequence<const T>, \
                        Sequence<T>, State<T>);
FASTLSTM_INSTANTIATE(float)
FASTLSTM_INSTANTIATE(double)

}  // namespace fastlstm
