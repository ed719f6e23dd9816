// The bindings of Weights, for arrays or tensors. _fastlstm.pyi documents the methods.
#pragma once

#include <atomic>

#include "python/array_format.h"
#include "python/batch.h"
#include "python/lazy.h"
#include "sequence/layer.h"

namespace fastlstm {

// A layer, and the axis order of its Python arrays.
template <class T>
struct PythonLayer {
  Layer<T> layer;
  bool batch_first;

  // Returns true if the call is estimated to take at most about 50 microseconds.
  bool is_short_call(const Batch& batch) const {
    constexpr double kMaxMultiplyAdds = 4e6;
    constexpr double kMultiplyAddsPerStep = 4000;
    constexpr double kWeightLoadTokens = 3;  // the cost of loading the weights, in tokens
    const double token_count = double(batch.steps) * double(batch.rows);
    const double weight_count = double(layer.impl().parameter_count);
    const double step_count = token_count * double(layer.sublayers());
    return weight_count * (token_count + kWeightLoadTokens) + step_count * kMultiplyAddsPerStep <=
           kMaxMultiplyAdds;
  }

  BatchAxes make_batch_axes(bool is_batched, Index first_size, Index second_size) const {
    if (!is_batched) return {first_size, 1, false, batch_first};
    return batch_first ? BatchAxes{second_size, first_size, true, true}
                       : BatchAxes{first_size, second_size, true, false};
  }

  // Allocates a copy of `state` (zeros for None) for a call to update in place, and points
  // `destination` at it. Returns a null object if `state` needs conversion or is invalid.
  py::object copy_state(py::handle state, const BatchAxes& batch_axes, State<T>& destination,
                        const ArrayFormat& array_format = {}) const {
    const auto copy_component = [&](py::handle component, Index width, T*& elements) {
      const Shape shape =
          batch_axes.append_batch_axis(Shape{}.append(layer.sublayers())).append(width);
      const ArrayView<T> argument = array_format.make_view<T>(component, ArrayKind::kState);
      if (!component.is_none() && !argument.is_contiguous(shape)) return py::object();
      py::object array = array_format.allocate<T>(shape, ArrayKind::kState);
      elements = array_format.make_view<T>(array, ArrayKind::kState).data();
      const Index count = layer.sublayers() * batch_axes.batch_size * width;
      if (component.is_none()) {
        std::fill_n(elements, count, 0);
      } else {
        std::copy_n(argument.data(), count, elements);
      }
      return array;
    };
    if (layer.c_size() == 0) return copy_component(state, layer.h_size(), destination.h);
    const bool is_pair = PyTuple_Check(state.ptr()) && PyTuple_GET_SIZE(state.ptr()) == 2;
    if (!is_pair && !state.is_none()) return {};
    const auto get_component = [&](int i) {
      return is_pair ? PyTuple_GET_ITEM(state.ptr(), i) : Py_None;
    };
    const py::object h = copy_component(get_component(0), layer.h_size(), destination.h);
    const py::object c = copy_component(get_component(1), layer.c_size(), destination.c);
    return h && c ? py::make_tuple(h, c) : py::object();
  }
};

// The fields of a native.Recording. That named tuple keeps the objects alive.
struct Recording {
  explicit Recording(py::handle fields);

  py::handle tape;
  py::handle input_shape;
  StepSelection step_selection;
  bool return_sequences;
  py::handle seed;
  py::handle x;
};

struct ForwardOptions {
  bool return_sequences = true;
  bool returns_none_if_invalid = false;  // if false, an invalid argument raises ValueError
  const Recording* recording = nullptr;  // null for inference
};

template <class T>
class PythonWeights {
 public:
  PythonWeights(const PythonLayer<T>& layer, const py::list& parameters, bool may_change,
                const ArrayFormat& array_format);

  const PythonLayer<T>& python_layer() const { return python_layer_; }

  py::object forward(const ArrayFormat& array_format, py::handle x, py::handle state,
                     const StepSelection& step_selection, const ForwardOptions& options);
  py::object backward(const ArrayFormat& array_format, const Recording& recording, py::handle dy,
                      py::handle dstate, bool input_gradient, bool step_norms);
  py::object read_tape(const Recording& recording, Index stacked_layer, char name);

  // Returns the borrowed weights if may_change_, and otherwise packs them on first use.
  const Weights<T>& get_weights_for_pass(Pass pass) {
    if (may_change_) return borrowed_;
    return packed_[int(pass)].get_or_compute([&] {
      if (array_references_.is_none()) {
        throw py::value_error("backward requires float weights, but these are quantized.");
      }
      std::unique_ptr<Weights<T>> packed;
      run_engine([&](Context& context) {
        packed = std::make_unique<Weights<T>>(borrowed_.packed(context, pass));
      });
      return packed;
    });
  }

 private:
  // Skips packing for a first call of one timestep: in online learning the weights change after
  // each such call, so packing is not amortized. In fixed point, the forward pass always packs, so
  // that its output is bitwise identical for any batch, and the backward pass decides by token
  // count alone, so that calls of equal length compute gradients the same way.
  const Weights<T>& get_weights_for_call(Pass pass, const Batch& batch) {
    // Only the first call writes the flag, so that its cache line can stay shared between threads.
    const bool is_first_call = !was_called_[int(pass)] && !was_called_[int(pass)].exchange(true);
    const bool skips_packing =
        layer_.config().precision == Precision::kFull
            ? is_first_call && batch.steps == 1 && !packed_[int(pass)].has_value()
            : pass == Pass::kBackward && batch.tokens() < kMinTokensToQuantize;
    return skips_packing && !array_references_.is_none() ? borrowed_ : get_weights_for_pass(pass);
  }

  Shape get_output_shape(const BatchAxes& batch_axes, const Call<T>& call) const;
  void attach_tape(const ArrayFormat& array_format, const Recording& recording,
                   Call<T>& call) const;
  BatchAxes read_recording(const ArrayFormat& array_format, const Recording& recording,
                           Call<T>& call) const;

  PythonLayer<T> python_layer_;
  const Layer<T>& layer_ = python_layer_.layer;
  bool may_change_;
  py::object array_references_;
  Weights<T> borrowed_;
  Lazy<Weights<T>> packed_[2];  // indexed by Pass
  std::atomic<bool> was_called_[2] = {};
};

}  // namespace fastlstm
