// The backward pass through all layers.
#include <cmath>

#include "sequence/backward_loop.h"
#include "sequence/execution.h"

namespace fastlstm {
namespace {

template <class T>
class BackwardPass {
 public:
  BackwardPass(Context::Impl& context, const Layer<T>& layer, const PackedWeights<T>& weights,
               const Call<T>& call, const Gradients<T>& gradients, Sequence<const T> x)
      : gradients_(gradients),
        state_{gradients.state, call.batch.rows},
        execution_(context, layer, weights, call, state_, Pass::kBackward),
        layer_(layer.impl()),
        programs_(execution_.programs),
        batch_layout_(execution_.batch_layout),
        plan_(execution_.plan),
        layer_count_(layer_.config.num_layers),
        last_only_(call.last_only),
        x_(TokenArray<T>::create(x, call.batch)),
        d_x_(TokenArray<T>::create(gradients.x, call.batch)),
        d_y_(TokenArray<T>::create(gradients.y, call.batch, call.last_only)) {
    Arena& scratch = context.scratch;
    for (Index i = 0; i < min_index(2, layer_count_ - 1); ++i) {
      layer_buffers_[i] =
          execution_.allocate_layer_buffer(batch_layout_.max_length(), layer.output_size());
    }
    if (layer_.directions == 2) {
      reverse_d_input_ = scratch.allocate<T>(
          max_index(count_input_elements(0), count_input_elements(layer_count_ - 1)));
    }
    allocate_accumulators(scratch);
    memory_ = scratch.allocate<BackwardMemory<T>>(plan_.thread_count());
    for (int thread = 0; thread < plan_.thread_count(); ++thread) {
      memory_[thread] = {scratch.allocate<T>(programs_.max_state_buffer_size),
                         scratch.allocate<T*>(2, programs_.max_gate_scratch_size)};
    }
  }

  void run() {
    execution_.apply_final_resets();
    execution_.run(compute_packed_input_size(), [&](ThreadState<T>& thread_state) {
      for (Index layer = layer_count_ - 1; layer >= 0 && !thread_state.thread.is_interrupted();
           --layer) {
        execution_.run_jobs(thread_state, layer,
                            [&](const Job<T>& job) { run_job(thread_state, job, layer); });
        thread_state.thread.parallel_for(
            plan_.thread_count(), [&](Index task_index) { reduce_gradients(layer, task_index); });
      }
      if (d_x_.data) execution_.zero_padding(thread_state.thread, d_x_, layer_.config.input_size);
    });
  }

 private:
  Index compute_packed_input_size() const {
    Index max_size = 0;
    for (const Program& program : programs_.by_sublayer) {
      max_size = max_index(
          max_size, WeightGradients<T>::compute_memory_size(layer_, program, plan_.chunk_tokens));
    }
    return max_size;
  }

  T* get_parameter_gradient(Index sublayer, ParameterKind name) const {
    return gradients_.parameters[layer_.parameter_indices[sublayer][name]];
  }

  // Shard 0 accumulates directly into the output gradients. Each other shard reuses one buffer for
  // all layers.
  void allocate_accumulators(Arena& scratch) {
    Index max_weight_count = 0;
    for (const Program& program : programs_.by_sublayer)
      max_weight_count = max_index(max_weight_count, program.weight_count);
    accumulators_ = scratch.allocate<GradientAccumulators<T>>(layer_.sublayers, plan_.shard_count);
    for (Index direction = 0; direction < layer_.directions; ++direction) {
      for (Index shard = 0; shard < plan_.shard_count; ++shard) {
        T* const memory = scratch.allocate<T>(shard > 0 ? max_weight_count : 0);
        const GradientAccumulators<T> direction_accumulators{
            .matrices = {},
            .vectors = scratch.allocate<double>(programs_.max_gate_scratch_size),
            .squared_norms = gradients_.step_norms
                                 ? scratch.allocate<double>(batch_layout_.timestep_count())
                                 : nullptr};
        for (Index sublayer = direction; sublayer < layer_.sublayers;
             sublayer += layer_.directions) {
          GradientAccumulators<T>& accumulators =
              accumulators_[sublayer * plan_.shard_count + shard] = direction_accumulators;
          T* next = memory;
          for (const MatmulOp& matmul : programs_[sublayer].matmuls) {
            if (accumulators.matrices[matmul.parameter]) continue;
            const ParameterShape& shape =
                layer_.parameters[layer_.parameter_indices[sublayer][matmul.parameter]];
            accumulators.matrices[matmul.parameter] =
                shard > 0 ? next : get_parameter_gradient(sublayer, matmul.parameter);
            if (shard > 0) next += shape.size();
          }
        }
      }
    }
  }

  const GradientAccumulators<T>& get_accumulators(Index sublayer, Index shard) const {
    return accumulators_[sublayer * plan_.shard_count + shard];
  }

  const TokenArray<T>& get_input_gradient(Index layer) const {
    return layer ? layer_buffers_[(layer - 1) % 2] : d_x_;
  }

  Index count_input_elements(Index layer) const {
    if (layer > 0) return batch_layout_.token_count() * layer_buffers_[0].time_stride;
    if (!d_x_.data) return 0;
    const Index position_count = d_x_.is_packed()
                                     ? batch_layout_.token_count()
                                     : batch_layout_.timestep_count() * batch_layout_.batch_size();
    return position_count * layer_.config.input_size;
  }

  void run_job(ThreadState<T>& thread_state, const Job<T>& job, Index layer) const {
    const bool is_last_layer = layer + 1 == layer_count_;
    const TokenArray<T>& d_output = is_last_layer ? d_y_ : get_input_gradient(layer + 1);
    JobGradients<T> gradients{.output = d_output.offset_by_features(job.direction * layer_.h_size),
                              .last_only = is_last_layer && last_only_,
                              .input = get_input_gradient(layer),
                              .accumulators = get_accumulators(job.sublayer, job.shard)};
    if (job.direction == 1 && gradients.input.data) gradients.input.data = reverse_d_input_;
    BackwardLoop<T>(layer_, thread_state, memory_[thread_state.thread.index()], job, x_, gradients)
        .run();
  }

  // Sums the shards' accumulators in a fixed order, and the input gradients of the two directions.
  void reduce_gradients(Index layer, Index task_index) const {
    const auto get_task_range = [&](Range range) {
      return partition_range(range, task_index, plan_.thread_count());
    };
    const auto add_range = [&](T* source, T* destination, Range range) {
      layer_.kernels.add_rows({&source, 0}, {&destination, 0}, 1, get_task_range(range));
    };
    if (layer_.directions == 2)
      add_range(reverse_d_input_, get_input_gradient(layer).data, {0, count_input_elements(layer)});
    for (Index direction = 0; direction < layer_.directions; ++direction) {
      const Index sublayer = layer * layer_.directions + direction;
      for (const MatmulOp& matmul : programs_[sublayer].matmuls) {
        const Index offset = matmul.first_row * matmul.source.width;
        for (Index shard = 1; shard < plan_.shard_count; ++shard) {
          add_range(get_accumulators(sublayer, shard).matrices[matmul.parameter],
                    get_parameter_gradient(sublayer, matmul.parameter),
                    {offset, offset + matmul.weight_count()});
        }
      }
      if (gradients_.step_norms)
        reduce_step_norms(sublayer, get_task_range({0, batch_layout_.timestep_count()}));
      if (direction % plan_.thread_count() == task_index) reduce_vector_gradients(sublayer);
    }
  }

  void reduce_step_norms(Index sublayer, Range time_range) const {
    for (Index time = time_range.begin; time < time_range.end; ++time) {
      double sum = 0;
      for (Index shard = 0; shard < plan_.shard_count; ++shard)
        sum += get_accumulators(sublayer, shard).squared_norms[time];
      gradients_.step_norms[sublayer * batch_layout_.timestep_count() + time] = std::sqrt(sum);
    }
  }

  void reduce_vector_gradients(Index sublayer) const {
    const Program& program = programs_[sublayer];
    double* const total = get_accumulators(sublayer, 0).vectors;
    for (Index shard = 1; shard < plan_.shard_count; ++shard) {
      for (Index i = 0; i < program.gate_scratch_size; ++i)
        total[i] += get_accumulators(sublayer, shard).vectors[i];
    }
    for (const VectorParameter& parameter : program.vector_parameters) {
      T* const gradient =
          get_parameter_gradient(sublayer, parameter.parameter) + parameter.first_row;
      for_each_contiguous_span(parameter.view, {0, parameter.view.width}, layer_.kernels.lanes,
                               [&](Index column, Index row, Index count) {
                                 std::copy_n(total + parameter.view.offset + column, count,
                                             gradient + row);
                               });
    }
  }

  const Gradients<T>& gradients_;
  StateView<T> state_;
  Execution<T> execution_;
  const typename Layer<T>::Impl& layer_;
  const ProgramSet& programs_;
  const BatchLayout& batch_layout_;
  const ExecutionPlan& plan_;
  Index layer_count_;
  bool last_only_;
  TokenArray<T> x_;
  TokenArray<T> d_x_;
  TokenArray<T> d_y_;
  TokenArray<T> layer_buffers_[2];
  // The reverse direction's input gradient, with the same layout as the forward direction's.
  T* reverse_d_input_ = nullptr;
  GradientAccumulators<T>* accumulators_;  // indexed by (sublayer, shard)
  BackwardMemory<T>* memory_;              // indexed by thread
};

}  // namespace

template <class T>
void backward(Context& context, const Weights<T>& weights, const Call<T>& call,
              const Gradients<T>& gradients, Sequence<const T> x) {
  const Layer<T>& layer = weights.layer();
  validate_call(layer, call, gradients.state);
  if (!call.tape)
    throw std::invalid_argument("call.tape is null, expected the tape of a forward call");
  if (gradients.parameters.size() != layer.parameters().size()) {
    throw std::invalid_argument("gradients.parameters has " +
                                std::to_string(gradients.parameters.size()) +
                                " pointers, expected " + std::to_string(layer.parameters().size()));
  }
  if (!call.tape_keeps_x && !x.data && call.batch.tokens() > 0) {
    throw std::invalid_argument(
        "x.data is null, expected the input of the forward call because call.tape_keeps_x is "
        "false");
  }
  context.impl().begin_call();
  const auto packed = get_packed_weights(context.impl(), weights, Pass::kBackward, call.batch);
  BackwardPass<T>(context.impl(), layer, packed, call, gradients, x).run();
}

template void backward(Context&, const Weights<float>&, const Call<float>&, const Gradients<float>&,
                       Sequence<const float>);
template void backward(Context&, const Weights<double>&, const Call<double>&,
                       const Gradients<double>&, Sequence<const double>);

}  // namespace fastlstm
