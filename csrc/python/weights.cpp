#include "python/weights.h"

#include <pybind11/native_enum.h>

#include "python/module.h"

namespace fastlstm {

Recording::Recording(py::handle fields) {
  // Interned once, so that a call allocates no strings and its lookups hit the type's cache.
  static const struct {
    py::handle tape = PyUnicode_InternFromString("tape");
    py::handle input_shape = PyUnicode_InternFromString("input_shape");
    py::handle lengths = PyUnicode_InternFromString("lengths");
    py::handle mask = PyUnicode_InternFromString("mask");
    py::handle reset = PyUnicode_InternFromString("reset");
    py::handle return_sequences = PyUnicode_InternFromString("return_sequences");
    py::handle seed = PyUnicode_InternFromString("seed");
    py::handle x = PyUnicode_InternFromString("x");
  } names;
  tape = fields.attr(names.tape);
  input_shape = fields.attr(names.input_shape);
  step_selection = {fields.attr(names.lengths), fields.attr(names.mask), fields.attr(names.reset)};
  return_sequences = fields.attr(names.return_sequences).cast<bool>();
  seed = fields.attr(names.seed);
  x = fields.attr(names.x);
}

namespace {

Shape get_shape(const ParameterShape& parameter) {
  const Shape row_shape = Shape{}.append(parameter.rows);
  return parameter.columns ? row_shape.append(parameter.columns) : row_shape;
}

// Each item is an array, or for a quantized matrix the tuple (int16 integers, row scales, bit
// count, smoothing scales).
template <class T>
std::vector<Parameter<T>> read_parameters(const Layer<T>& layer, const py::list& argument,
                                          const ArrayFormat& array_format) {
  require_compatible(argument.size() == layer.parameters().size(), "parameters");
  std::vector<Parameter<T>> parameters;
  parameters.reserve(argument.size());
  for (const py::handle item : argument) {
    const ParameterShape& parameter = layer.parameters()[parameters.size()];
    const Shape shape = get_shape(parameter);
    if (!PyTuple_Check(item.ptr())) {
      const ArrayView<T> values = array_format.make_view<T>(item, ArrayKind::kParameter);
      require_compatible(values.is_contiguous(shape), parameter.name.c_str());
      parameters.push_back({values.data()});
      continue;
    }
    const auto quantized = py::reinterpret_borrow<py::tuple>(item);
    parameters.push_back(
        {.values = get_contiguous_data<T>(quantized[1], Shape{}.append(shape.sizes[0]), "scales"),
         .integers = get_contiguous_data<std::int16_t>(quantized[0], shape, "integers"),
         .bits = quantized[2].cast<int>(),
         .balance = quantized[3].is_none()
                        ? nullptr
                        : get_contiguous_data<T>(quantized[3], Shape{}.append(shape.sizes[1]),
                                                 "balance")});
  }
  return parameters;
}

template <class Element, class T>
Sequence<Element> to_output_sequence(const ArrayView<T>& view, const BatchAxes& batch_axes,
                                     const Call<T>& call) {
  return call.last_only ? view.template to_single_step<Element>(batch_axes)
                        : view.template to_sequence<Element>(batch_axes);
}

}  // namespace

template <class T>
PythonWeights<T>::PythonWeights(const PythonLayer<T>& layer, const py::list& parameters,
                                bool may_change, const ArrayFormat& array_format)
    : python_layer_(layer),
      may_change_(may_change),
      array_references_(py::tuple(parameters)),
      borrowed_(layer.layer, read_parameters(layer.layer, parameters, array_format)) {
  const auto is_quantized = [](py::handle item) { return PyTuple_Check(item.ptr()); };
  if (may_change || std::none_of(parameters.begin(), parameters.end(), is_quantized)) return;
  // Pack now and release the arrays: the int16 integers are temporary copies that were widened for
  // this call.
  get_weights_for_pass(Pass::kForward);
  array_references_ = py::none();
}

template <class T>
Shape PythonWeights<T>::get_output_shape(const BatchAxes& batch_axes, const Call<T>& call) const {
  return (call.last_only ? batch_axes.append_batch_axis() : batch_axes.get_leading_shape())
      .append(layer_.output_size());
}

template <class T>
void PythonWeights<T>::attach_tape(const ArrayFormat& array_format, const Recording& recording,
                                   Call<T>& call) const {
  call.training = !recording.seed.is_none();
  if (call.training) call.seed = recording.seed.cast<std::uint64_t>();
  call.tape_keeps_x = recording.x.is_none();
  const ArrayView<T> array = array_format.make_view<T>(recording.tape, ArrayKind::kParameter);
  const Index element_count = layer_.tape_size(call.training, call.tape_keeps_x)
                                  .elements(call.batch.tokens(), call.batch.rows);
  require_compatible(array.ndim() == 1 && array.size(0) >= element_count && array.stride(0) == 1,
                     "tape");
  call.tape = array.data();
}

template <class T>
py::object PythonWeights<T>::forward(const ArrayFormat& array_format, py::handle x,
                                     py::handle state, const StepSelection& step_selection,
                                     const ForwardOptions& options) {
  const auto reject = [&](const char* argument) {
    require_compatible(options.returns_none_if_invalid, argument);
    return py::none();
  };
  const ArrayView<T> input = array_format.make_view<T>(x, ArrayKind::kSequence);
  if (input.ndim() != 2 && input.ndim() != 3) return reject("x");
  const BatchAxes batch_axes =
      array_format.layout() == SequenceLayout::kConcatenated
          ? make_packed_axes(input.size(0), step_selection.lengths)
          : python_layer_.make_batch_axes(input.ndim() == 3, input.size(0), input.size(1));
  Call<T> call{.last_only = !options.return_sequences};
  if (!input.has_contiguous_features(
          batch_axes.get_leading_shape().append(layer_.config().input_size)))
    return reject("x");
  if (!read_batch(step_selection, batch_axes, call.batch)) return reject("lengths, mask or reset");
  State<T> final_state_data;
  const py::object final_state =
      python_layer_.copy_state(state, batch_axes, final_state_data, array_format);
  if (!final_state) return reject("state");
  if (options.recording) attach_tape(array_format, *options.recording, call);

  const bool returns_y = array_format.layout() != SequenceLayout::kOneStep;
  const Shape y_shape = get_output_shape(batch_axes, call);
  const py::object y = returns_y ? array_format.allocate<T>(y_shape, ArrayKind::kSequence)
                                 : allocate_array<T>(y_shape);
  const auto source = input.template to_sequence<const T>(batch_axes);
  const auto destination =
      to_output_sequence<T>(array_format.make_view<T>(y, ArrayKind::kSequence), batch_axes, call);
  const Weights<T>& weights = get_weights_for_call(Pass::kForward, call.batch);
  run_engine(
      [&](Context& context) {
        fastlstm::forward(context, weights, call, source, destination, final_state_data);
        get_last_plan() = context.impl().last_plan;
      },
      python_layer_.is_short_call(call.batch));
  return py::make_tuple(returns_y ? y : py::none(), final_state);
}

template <class T>
BatchAxes PythonWeights<T>::read_recording(const ArrayFormat& array_format,
                                           const Recording& recording, Call<T>& call) const {
  const auto shape = py::reinterpret_borrow<py::object>(recording.input_shape).cast<py::tuple>();
  const StepSelection& step_selection = recording.step_selection;
  const BatchAxes batch_axes =
      array_format.layout() == SequenceLayout::kConcatenated
          ? make_packed_axes(shape[0].cast<Index>(), step_selection.lengths)
          : python_layer_.make_batch_axes(shape.size() == 3, shape[0].cast<Index>(),
                                          shape[1].cast<Index>());
  require_compatible(read_batch(step_selection, batch_axes, call.batch), "tape");
  call.last_only = !recording.return_sequences;
  attach_tape(array_format, recording, call);
  return batch_axes;
}

template <class T>
py::object PythonWeights<T>::backward(const ArrayFormat& array_format, const Recording& recording,
                                      py::handle dy, py::handle dstate, bool input_gradient,
                                      bool step_norms) {
  Call<T> call;
  const BatchAxes batch_axes = read_recording(array_format, recording, call);
  Sequence<const T> x;
  if (!call.tape_keeps_x) {
    const ArrayView<T> argument = array_format.make_view<T>(recording.x, ArrayKind::kSequence);
    require_compatible(argument.has_contiguous_features(
                           batch_axes.get_leading_shape().append(layer_.config().input_size)),
                       "x");
    x = argument.template to_sequence<const T>(batch_axes);
  }
  Gradients<T> gradients;
  const py::object d_state =
      python_layer_.copy_state(dstate, batch_axes, gradients.state, array_format);
  require_compatible(bool(d_state), "dstate");
  if (!dy.is_none()) {
    const ArrayView<T> argument = array_format.make_view<T>(dy, ArrayKind::kSequence);
    require_compatible(argument.has_contiguous_features(get_output_shape(batch_axes, call)), "dy");
    gradients.y = to_output_sequence<const T>(argument, batch_axes, call);
  }
  py::object dx = py::none();
  if (input_gradient) {
    dx = array_format.allocate<T>(batch_axes.get_leading_shape().append(layer_.config().input_size),
                                  ArrayKind::kSequence);
    gradients.x = array_format.make_view<T>(dx, ArrayKind::kSequence).to_sequence(batch_axes);
  }
  py::list d_parameters;
  gradients.parameters.reserve(layer_.parameters().size());
  for (const ParameterShape& parameter : layer_.parameters()) {
    const py::object gradient =
        array_format.allocate<T>(get_shape(parameter), ArrayKind::kParameter);
    gradients.parameters.push_back(
        array_format.make_view<T>(gradient, ArrayKind::kParameter).data());
    d_parameters.append(gradient);
  }
  const py::object norms = allocate_array<double>(
      Shape{}.append(layer_.sublayers()).append(step_norms ? batch_axes.step_count : 0));
  if (step_norms) gradients.step_norms = get_array_data<double>(norms);

  const Weights<T>& weights = get_weights_for_call(Pass::kBackward, call.batch);
  run_engine(
      [&](Context& context) {
        fastlstm::backward(context, weights, call, gradients, x);
        get_last_plan() = context.impl().last_plan;
      },
      python_layer_.is_short_call(call.batch));
  return py::make_tuple(dx, d_state, d_parameters, norms);
}

template <class T>
py::object PythonWeights<T>::read_tape(const Recording& recording, Index stacked_layer, char name) {
  Call<T> call;
  const BatchAxes batch_axes = read_recording({}, recording, call);
  if (array_references_.is_none()) {
    throw py::value_error("read_tape requires float weights, but these are quantized.");
  }
  const Index width = layer_.output_size() / layer_.h_size() * layer_.config().hidden_size;
  const py::object values = allocate_array<T>(batch_axes.get_leading_shape().append(width));
  const Sequence<T> destination = ArrayView<T>(values).to_sequence(batch_axes);
  std::fill_n(destination.data, batch_axes.step_count * batch_axes.batch_size * width, 0);
  run_engine([&](Context& context) {
    fastlstm::read_tape(context, borrowed_, call, stacked_layer, name, destination);
  });
  return values;
}

template <class T>
void define_weights(py::module_& module, const char* name) {
  using Class = PythonWeights<T>;
  using Object = py::handle;
  using namespace py::literals;
  py::class_<Class>(module, name)
      .def(
          "try_infer",
          [](Class& self, Object x, Object state, Object lengths, Object mask, Object reset,
             Object return_sequences) {
            if (!PyBool_Check(return_sequences.ptr())) return py::object(py::none());
            return self.forward({}, x, state, {lengths, mask, reset},
                                {.return_sequences = return_sequences.ptr() == Py_True,
                                 .returns_none_if_invalid = true});
          },
          "x"_a, "state"_a, "lengths"_a, "mask"_a, "reset"_a, "return_sequences"_a)
      .def(
          "infer",
          [](Class& self, const ArrayFormat& array_format, Object x, Object state, Object lengths,
             Object mask, Object reset, bool return_sequences) {
            return self.forward(array_format, x, state, {lengths, mask, reset},
                                {.return_sequences = return_sequences});
          },
          "array_format"_a, "x"_a, "state"_a, "lengths"_a, "mask"_a, "reset"_a,
          "return_sequences"_a)
      .def(
          "forward",
          [](Class& self, const ArrayFormat& array_format, Object x, Object state, Object fields) {
            const Recording recording(fields);
            return self.forward(
                array_format, x, state, recording.step_selection,
                {.return_sequences = recording.return_sequences, .recording = &recording});
          },
          "array_format"_a, "x"_a, "state"_a, "recording"_a)
      .def(
          "backward",
          [](Class& self, const ArrayFormat& array_format, Object recording, Object dy,
             Object dstate, bool input_gradient, bool step_norms) {
            return self.backward(array_format, Recording(recording), dy, dstate, input_gradient,
                                 step_norms);
          },
          "array_format"_a, "recording"_a, "dy"_a, "dstate"_a, "input_gradient"_a, "step_norms"_a)
      .def(
          "read_tape",
          [](Class& self, Object recording, Index layer_index, char letter) {
            return self.read_tape(Recording(recording), layer_index, letter);
          },
          "recording"_a, "layer_index"_a, "letter"_a);
}

template class PythonWeights<float>;
template class PythonWeights<double>;

void define_weights(py::module_& module) {
  py::native_enum<SequenceLayout>(module, "SequenceLayout", "enum.Enum")
      .value("PADDED", SequenceLayout::kPadded)
      .value("BATCH_FIRST", SequenceLayout::kBatchFirst)
      .value("ONE_STEP", SequenceLayout::kOneStep)
      .value("CONCATENATED", SequenceLayout::kConcatenated)
      .finalize();
  py::class_<ArrayFormat>(module, "ArrayFormat")
      .def(py::init<>())
      .def(py::init<SequenceLayout, const py::type&, py::function>(), py::arg("layout"),
           py::arg("tensor_type"), py::arg("allocate"));
  define_weights<float>(module, "_Weights32");
  define_weights<double>(module, "_Weights64");
  module.attr("Weights") = module.attr("_Weights32") | module.attr("_Weights64");
}

}  // namespace fastlstm
