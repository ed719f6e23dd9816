#include "sequence/tape.h"

#include <algorithm>
#include <stdexcept>

#include "platform/float_mode.h"
#include "sequence/thread_state.h"

namespace fastlstm {

template <class T>
void read_tape(Context& context, const Weights<T>& weights, const Call<T>& call,
               Index stacked_layer, char name, Sequence<T> values) {
  const auto& layer = weights.layer().impl();
  if (!call.tape)
    throw std::invalid_argument("call.tape is null, expected the tape of a forward call");
  if (stacked_layer < 0 || stacked_layer >= layer.config.num_layers) {
    throw std::invalid_argument("stacked_layer is " + std::to_string(stacked_layer) +
                                ", expected 0 to " + std::to_string(layer.config.num_layers - 1));
  }
  context.impl().begin_call();
  Arena& scratch = context.impl().scratch;
  const BatchLayout batch_layout(call.batch, scratch);
  const ProgramSet& programs = select_programs(layer, call, batch_layout);
  const auto& labeled_views = programs[stacked_layer * layer.directions].labeled_views;
  const auto match = std::find_if(labeled_views.begin(), labeled_views.end(),
                                  [&](const LabeledView& item) { return item.name == name; });
  if (match == labeled_views.end()) {
    std::string labels;
    for (const LabeledView& item : labeled_views) labels += item.name;
    throw std::invalid_argument(std::string("name is '") + name +
                                "', expected one of the characters \"" + labels + "\"");
  }
  const BufferView& view = match->view;

  T* const state_buffers = scratch.allocate<T>(2, programs.max_state_buffer_size);
  T* const gate_scratch = scratch.allocate<T>(programs.max_gate_scratch_size);
  TimeChunk<T> time_chunk(1, programs.max_state_buffer_size, scratch);
  PointwiseArguments<T> arguments = time_chunk.make_arguments();
  const ScopedFloatMode mode(kKernelFloatMode);
  for (Index direction = 0; direction < layer.directions; ++direction) {
    const auto destination =
        TokenArray<T>::create(values, call.batch).offset_by_features(direction * view.width);
    Job<T> job = Job<T>::create(layer, call, batch_layout, stacked_layer, direction);
    job.weights = {.vector_parameters = get_vector_parameters(weights, job.sublayer, scratch)};
    for (Index sorted_index = 0; sorted_index < batch_layout.active_batch_size(); ++sorted_index) {
      const StateBuffers<T> recomputed{state_buffers, programs.max_state_buffer_size, sorted_index};
      const StateBuffers<T> checkpointed{state_buffers, programs.max_state_buffer_size,
                                         sorted_index, job.tape};
      const auto copy_token = [&](Index, Index, const Token& token, Index) {
        *time_chunk.values(kPreviousState) =
            token.is_reset ? time_chunk.zeros() : checkpointed.get_previous(sorted_index, token);
        *time_chunk.values(kState) =
            (job.program.can_recompute ? recomputed : checkpointed).get_next(sorted_index, token);
        if (job.program.can_recompute) recompute_tokens(job.program, TeamTask{}, {0, 1}, arguments);
        const T* const source = *time_chunk.values(view.buffer_kind) + view.offset;
        for_each_contiguous_span(
            view, {0, view.width}, layer.kernels.lanes, [&](Index column, Index unit, Index count) {
              std::copy_n(source + column, count, destination.at(token) + unit);
            });
      };
      for (Index step = 0; step < batch_layout.get_length(sorted_index); ++step) {
        time_chunk.fill(job, gate_scratch, {sorted_index, sorted_index + 1}, step, step + 1, {},
                        copy_token);
      }
    }
  }
}

template void read_tape(Context&, const Weights<float>&, const Call<float>&, Index, char,
                        Sequence<float>);
template void read_tape(Context&, const Weights<double>&, const Call<double>&, Index, char,
                        Sequence<double>);

}  // namespace fastlstm
