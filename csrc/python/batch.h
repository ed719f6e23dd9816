// Reads lengths, mask and reset. The read_* functions return false if an argument needs conversion
// or is invalid.
#pragma once

#include "python/arrays.h"

namespace fastlstm {

// The optional arguments that select the timesteps of each sequence.
struct StepSelection {
  py::handle lengths = Py_None;
  py::handle mask = Py_None;
  py::handle reset = Py_None;
};

inline bool read_flags(py::handle object, const BatchAxes& batch_axes,
                       Sequence<const std::uint8_t>& flags) {
  if (object.is_none()) return true;
  const ArrayView<bool> array(object);
  if (!array.has_shape(batch_axes.get_leading_shape())) return false;
  flags = array.to_sequence<const std::uint8_t>(batch_axes);
  return true;
}

inline bool read_batch(const StepSelection& step_selection, const BatchAxes& batch_axes,
                       Batch& batch) {
  batch = {.steps = batch_axes.step_count,
           .rows = batch_axes.batch_size,
           .end_to_end = batch_axes.is_packed()};
  if (!step_selection.lengths.is_none()) {
    const ArrayView<std::int64_t> lengths(step_selection.lengths);
    const auto is_valid_length = [&](std::int64_t length) {
      return 0 <= length && length <= batch_axes.step_count;
    };
    if (!lengths.is_contiguous(Shape{}.append(batch_axes.batch_size))) return false;
    if (!std::all_of(lengths.data(), lengths.data() + batch_axes.batch_size, is_valid_length))
      return false;
    batch.lengths = lengths.data();
  }
  return read_flags(step_selection.mask, batch_axes, batch.mask) &&
         read_flags(step_selection.reset, batch_axes, batch.reset);
}

// Returns the axes of packed sequences whose token axis has size `token_count`.
inline BatchAxes make_packed_axes(Index token_count, py::handle lengths) {
  const ArrayView<std::int64_t> view(lengths);
  require_compatible(view.ndim() == 1 && view.size(0) > 0, "lengths");
  BatchAxes batch_axes{
      .step_count = token_count, .batch_size = view.size(0), .packed_token_count = token_count};
  Batch batch;
  require_compatible(read_batch({lengths}, batch_axes, batch) && batch.tokens() == token_count,
                     "lengths");
  batch_axes.step_count = *std::max_element(batch.lengths, batch.lengths + batch.rows);
  return batch_axes;
}

}  // namespace fastlstm
