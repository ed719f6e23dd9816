// The implementation of Stream.
#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "sequence/forward.h"
#include "sequence/planner.h"

namespace fastlstm {

template <class T>
struct Stream<T>::Impl {
  Impl(const Layer<T>& source_layer, Index sequence_count, Allocator* allocator)
      : layer(source_layer),
        batch_size(sequence_count),
        arena(allocator),
        state(allocate_state()),
        backup(allocate_state()),
        batch_indices(arena.allocate<Index>(batch_size)),
        is_selected(arena.allocate<bool>(batch_size)) {
    std::fill_n(is_selected, batch_size, false);
  }

  State<T> allocate_state() {
    T* const h = arena.allocate<T>(layer.sublayers(), batch_size, layer.h_size());
    return {h, layer.c_size() ? arena.allocate<T>(layer.sublayers(), batch_size, layer.c_size())
                              : nullptr};
  }

  // Validates and copies `indices`. Each is read only once, because another thread may be modifying
  // them.
  bool select_sequences(Index index_count, const std::int64_t* indices) {
    selected_count = 0;
    if (index_count < 0 || index_count > batch_size || (!indices && index_count != batch_size))
      return false;
    Index valid_count = 0;
    for (; valid_count < index_count; ++valid_count) {
      const Index batch_index = indices ? indices[valid_count] : valid_count;
      if (batch_index < 0 || batch_index >= batch_size ||
          std::exchange(is_selected[batch_index], true))
        break;
      batch_indices[valid_count] = batch_index;
    }
    for (Index i = 0; i < valid_count; ++i) is_selected[batch_indices[i]] = false;
    if (valid_count == index_count) selected_count = valid_count;
    return valid_count == index_count;
  }

  // Calls body(state, backup, width) for h and c of each selected sequence in each sublayer.
  template <class Body>
  void for_each_selected_state(Body body) const {
    const Index widths[] = {layer.h_size(), layer.c_size()};
    const StateView<T> current{state, batch_size, batch_indices};
    const StateView<T> saved{backup, selected_count};
    for (std::size_t component = 0; component < 2 && widths[component] > 0; ++component) {
      for (Index sublayer = 0; sublayer < layer.sublayers(); ++sublayer) {
        for (Index n = 0; n < selected_count; ++n) {
          body(current.at(component, widths[component], sublayer, n),
               saved.at(component, widths[component], sublayer, n), widths[component]);
        }
      }
    }
  }

  Layer<T> layer;
  Index batch_size;
  Arena arena;
  State<T> state;
  State<T> backup;  // the selected sequences' state before the last `advance`
  Index* batch_indices;
  bool* is_selected;
  Index selected_count = 0;
};

template <class T>
Stream<T>::Stream(const Layer<T>& layer, Index rows, Allocator* allocator) {
  if (layer.config().bidirectional || layer.config().reverse) {
    throw std::invalid_argument(
        "config.bidirectional and config.reverse must be false in a Stream");
  }
  if (rows < 1) {
    throw std::invalid_argument("rows is " + std::to_string(rows) + ", expected at least 1");
  }
  impl_ = std::make_unique<Impl>(layer, rows, allocator);
  static_cast<void>(reset(rows));
}

template <class T>
Stream<T>::~Stream() = default;

template <class T>
Index Stream<T>::rows() const {
  return impl_->batch_size;
}

template <class T>
State<T> Stream<T>::state() {
  return impl_->state;
}

template <class T>
bool Stream<T>::advance(Context& context, const Weights<T>& weights, const Batch& batch,
                        Sequence<const T> x, Sequence<T> y, const std::int64_t* batch_indices) {
  if (&weights.layer().impl() != &impl_->layer.impl()) {
    throw std::invalid_argument(
        "weights.layer() must be the Layer that the Stream was constructed with");
  }
  if (!impl_->select_sequences(batch.rows, batch_indices)) return false;
  StateView<T> state{impl_->state, impl_->batch_size, impl_->batch_indices};
  if (batch.steps == 1 && !batch.lengths && !batch.mask.data && !batch.reset.data) {
    // Each thread backs up the state that it loads, which avoids cross-core transfers. This call
    // can throw only before it modifies the state.
    const StateView<T> backup{impl_->backup, batch.rows};
    state.backup = &backup;
    run_forward_pass(context.impl(), weights, {.batch = batch}, x, y, state);
    return true;
  }
  impl_->for_each_selected_state(
      [](T* current, T* backup, Index width) { std::copy_n(current, width, backup); });
  try {
    run_forward_pass(context.impl(), weights, {.batch = batch}, x, y, state);
  } catch (...) {
    undo();
    throw;
  }
  return true;
}

template <class T>
void Stream<T>::undo() {
  impl_->for_each_selected_state(
      [](T* state, T* backup, Index width) { std::copy_n(backup, width, state); });
}

template <class T>
bool Stream<T>::reset(Index count, const std::int64_t* batch_indices) {
  if (!impl_->select_sequences(count, batch_indices)) return false;
  impl_->for_each_selected_state([](T* state, T*, Index width) { std::fill_n(state, width, 0); });
  impl_->selected_count = 0;
  return true;
}

template <class T>
void Stream<T>::reserve(Context& context, const Weights<T>& weights) {
  const Index width = impl_->layer.output_size();
  const std::vector<T> x(impl_->layer.config().input_size);
  std::vector<T> y(rows() * width);
  std::vector<std::int64_t> batch_indices(rows());
  std::iota(batch_indices.begin(), batch_indices.end(), 0);
  const auto run_trial_step = [&](Context& trial_context, Index selected_count) {
    if (advance(trial_context, weights, {.steps = 1, .rows = selected_count}, {x.data(), 0, 0},
                {y.data(), 0, width}, batch_indices.data()))
      undo();
    return trial_context.impl().scratch.capacity();
  };
  // In any plan, a thread needs at most its task counters plus the serial scratch memory of one
  // time chunk.
  constexpr Index kCounterBytes = 8 << 10;
  Arena& scratch = context.impl().scratch;
  Context serial_context(nullptr, scratch.allocator());
  const Index bytes_per_thread =
      run_trial_step(serial_context, min_index(rows(), kMaxForwardChunkTokens)) + kCounterBytes;
  const Index full_batch_bytes = run_trial_step(serial_context, rows());
  Executor* const executor = context.impl().executor;
  const bool is_serial = !executor || serial_context.impl().last_plan.is_too_small_for_threads;
  const int thread_count = is_serial ? 1 : executor->offer().threads;
  scratch.reserve(
      max_index(full_batch_bytes + (thread_count - 1) * bytes_per_thread + kCounterBytes,
                scratch.capacity()));
  if (executor) executor->reserve(thread_count);
  run_trial_step(context, rows());  // prefaults the pages that later steps are likely to use
}

template class Stream<float>;
template class Stream<double>;

}  // namespace fastlstm
