// The bindings of Stream: for NumPy arrays, and the C interface of fastlstm/include/fastlstm.h.
#include <mutex>
#include <optional>

#include "fastlstm.h"
#include "python/fork_safe_mutex.h"
#include "python/module.h"
#include "python/weights.h"

namespace fastlstm {
namespace {

template <class T>
class PythonStream {
 public:
  PythonStream(const PythonWeights<T>& weights, Index batch_size)
      : python_layer_(weights.python_layer()),
        context_(&get_process_runtime().executor, &get_process_runtime().memory_pool),
        stream_(layer_, batch_size, &get_process_runtime().memory_pool),
        interface_{.version = FASTLSTM_INTERFACE_VERSION,
                   .item_size = sizeof(T),
                   .batch_size = batch_size,
                   .input_size = layer_.config().input_size,
                   .output_size = layer_.output_size(),
                   .owner = this,
                   .advance = advance_from_c,
                   .reset = reset_from_c} {}

  // Without has_time_axis, x is a single timestep. Returns None if an argument needs conversion or
  // is invalid.
  py::object advance(PythonWeights<T>& weights, bool has_time_axis, py::handle x,
                     py::handle batch_indices, py::handle out,
                     const StepSelection& step_selection) {
    const ArrayView<T> input(x);
    const int batch_axis_count = input.ndim() - 1 - has_time_axis;
    if (batch_axis_count != 0 && batch_axis_count != 1) return py::none();
    const BatchAxes batch_axes =
        has_time_axis
            ? python_layer_.make_batch_axes(batch_axis_count, input.size(0), input.size(1))
            : BatchAxes{1, batch_axis_count ? input.size(0) : 1, batch_axis_count == 1};
    const Shape leading_shape =
        has_time_axis ? batch_axes.get_leading_shape() : batch_axes.append_batch_axis();
    const Shape output_shape = leading_shape.append(interface_.output_size);
    const ArrayView<T> out_view(out);
    const std::optional<BatchIndices> selection = read_batch_indices(batch_indices);
    Batch batch;
    if (!input.has_contiguous_features(leading_shape.append(interface_.input_size)) || !selection ||
        selection->count != batch_axes.batch_size ||
        !read_batch(step_selection, batch_axes, batch) ||
        !(out.is_none() || (out_view.has_shape(output_shape) && out_view.is_writable()))) {
      return py::none();
    }
    // If `out` is strided or overlaps x, compute into a temporary array and copy it.
    const bool in_place = out_view.is_contiguous(output_shape) && !out_view.overlaps(input);
    py::object y =
        in_place ? py::reinterpret_borrow<py::object>(out) : allocate_array<T>(output_shape);
    const ArrayView<T> output = in_place ? out_view : ArrayView<T>(y);
    const auto source = has_time_axis ? input.template to_sequence<const T>(batch_axes)
                                      : input.template to_single_step<const T>(batch_axes);
    const auto destination =
        has_time_axis ? output.to_sequence(batch_axes) : output.to_single_step(batch_axes);

    const Weights<T>& packed = weights.get_weights_for_pass(Pass::kForward);
    detect_torch_import();
    bool has_advanced = false;
    std::unique_lock lock(mutex_, std::defer_lock);
    // Release the GIL before blocking on the mutex, since its holder may be waiting for the GIL.
    const bool keeps_gil = python_layer_.is_short_call(batch) && lock.try_lock();
    run_without_gil(
        [&] {
          if (!lock) lock.lock();
          configure_context(packed, Caller::kPython);
          if (!has_time_axis && !is_reserved_) reserve(packed);
          has_advanced =
              stream_.advance(context_, packed, batch, source, destination, selection->indices);
        },
        keeps_gil);
    if (!has_advanced) return py::none();
    get_last_plan() = context_.impl().last_plan;
    if (!in_place && !out.is_none()) {
      out[py::ellipsis()] = y;
      y = py::reinterpret_borrow<py::object>(out);
    }
    // Handle pending signals now. An exception raised after the return would discard y with the
    // state already advanced.
    if (PyErr_CheckSignals() != 0) {
      stream_.undo();
      throw py::error_already_set();
    }
    return y;
  }

  void reset(py::handle batch_indices) {
    const std::optional<BatchIndices> selection = read_batch_indices(batch_indices);
    bool was_reset = false;
    if (selection)
      run_locked([&] { was_reset = stream_.reset(selection->count, selection->indices); });
    require_compatible(was_reset, "rows");
  }

  py::object get_state() {
    State<T> state_copy;
    py::object arrays = python_layer_.copy_state(py::none(), {1, stream_.rows()}, state_copy);
    run_locked([&] { copy_state(stream_.state(), state_copy); });
    return arrays;
  }

  void set_state(py::handle state) {
    State<T> state_copy;
    const py::object arrays = python_layer_.copy_state(state, {1, stream_.rows()}, state_copy);
    require_compatible(bool(arrays), "state");
    run_locked([&] { copy_state(state_copy, stream_.state()); });
  }

  py::capsule get_capsule(PythonWeights<T>& weights) {
    const Weights<T>& packed = weights.get_weights_for_pass(Pass::kForward);
    run_locked([&] {
      real_time_executor_.clear_reservation();
      configure_context(packed, Caller::kCompiledCode);
      reserve(packed);
    });
    return py::capsule(&interface_, FASTLSTM_CAPSULE_NAME);
  }

 private:
  struct BatchIndices {
    const std::int64_t* indices;
    Index count;
  };

  std::optional<BatchIndices> read_batch_indices(py::handle batch_indices) const {
    if (batch_indices.is_none()) return BatchIndices{nullptr, stream_.rows()};
    const ArrayView<std::int64_t> array(batch_indices);
    if (array.ndim() != 1 || !array.is_contiguous(Shape{}.append(array.size(0)))) return {};
    return BatchIndices{array.data(), array.size(0)};
  }

  void reserve(const Weights<T>& packed) {
    stream_.reserve(context_, packed);
    is_reserved_ = true;
  }

  enum class Caller { kPython, kCompiledCode };

  void configure_context(const Weights<T>& packed, Caller caller) {
    if (!last_weights_ || &last_weights_->impl() != &packed.impl()) last_weights_ = packed;
    const bool is_python = caller == Caller::kPython;
    context_.impl().executor =
        is_python ? static_cast<Executor*>(&get_process_runtime().executor) : &real_time_executor_;
    get_process_runtime().configure_context(context_, is_python ? check_python_signals : nullptr);
  }

  void copy_state(State<T> source, State<T> destination) const {
    const Index state_row_count = layer_.sublayers() * stream_.rows();
    std::copy_n(source.h, state_row_count * layer_.h_size(), destination.h);
    std::copy_n(source.c, state_row_count * layer_.c_size(), destination.c);
  }

  template <class Body>
  void run_locked(Body body) {
    run_without_gil([&] {
      const std::lock_guard lock(mutex_);
      body();
    });
  }

  // Never blocks: the caller may be a real-time thread, or hold the GIL that the mutex holder
  // needs.
  template <class Body>
  static int run_c_call(const fastlstm_stream* handle, Body body) noexcept {
    auto& self = *static_cast<PythonStream*>(handle->owner);
    try {
      const std::unique_lock lock(self.mutex_, std::try_to_lock);
      if (!lock) return FASTLSTM_BUSY;
      return body(self) ? FASTLSTM_OK : FASTLSTM_BAD_ARGUMENT;
    } catch (const std::exception&) {
      return FASTLSTM_FAILED;
    }
  }

  static int advance_from_c(const fastlstm_stream* handle, const void* x, void* y, Index step_count,
                            const std::int64_t* batch_indices, Index count) {
    if (step_count < 0) return FASTLSTM_BAD_ARGUMENT;
    const Index input_size = handle->input_size;
    const Index output_size = handle->output_size;
    return run_c_call(handle, [&](PythonStream& self) {
      self.configure_context(*self.last_weights_, Caller::kCompiledCode);
      return self.stream_.advance(
          self.context_, *self.last_weights_, {.steps = step_count, .rows = count},
          {static_cast<const T*>(x), count * input_size, input_size},
          {static_cast<T*>(y), count * output_size, output_size}, batch_indices);
    });
  }

  static int reset_from_c(const fastlstm_stream* handle, const std::int64_t* batch_indices,
                          Index count) {
    return run_c_call(handle,
                      [&](PythonStream& self) { return self.stream_.reset(count, batch_indices); });
  }

  PythonLayer<T> python_layer_;
  const Layer<T>& layer_ = python_layer_.layer;
  ForkSafeMutex mutex_;
  RealTimeExecutor real_time_executor_{get_process_runtime().executor};
  Context context_;  // not shared, so that its scratch memory stays reserved
  bool is_reserved_ = false;
  Stream<T> stream_;
  // The weights of the last Python call, which the C interface uses.
  std::optional<Weights<T>> last_weights_;
  fastlstm_stream interface_;
};

template <class T>
void define_stream(py::module_& module, const char* name) {
  using Class = PythonStream<T>;
  using Object = py::handle;
  using namespace py::literals;
  py::class_<Class>(module, name)
      .def(
          "try_step",
          [](Class& self, PythonWeights<T>& weights, Object x, Object batch_indices, Object out) {
            return self.advance(weights, /*has_time_axis=*/false, x, batch_indices, out, {});
          },
          "weights"_a, "x"_a, "rows"_a, "out"_a)
      .def(
          "try_advance",
          [](Class& self, PythonWeights<T>& weights, Object x, Object batch_indices, Object out,
             Object lengths, Object mask, Object reset) {
            return self.advance(weights, /*has_time_axis=*/true, x, batch_indices, out,
                                {lengths, mask, reset});
          },
          "weights"_a, "x"_a, "rows"_a, "out"_a, "lengths"_a, "mask"_a, "reset"_a)
      .def("reset", &Class::reset)
      .def("get_state", &Class::get_state)
      .def("set_state", &Class::set_state)
      .def("get_capsule", &Class::get_capsule);
  module.def("create_stream", [](PythonWeights<T>& weights, Index batch_size) {
    return std::make_unique<Class>(weights, batch_size);
  });
}

}  // namespace

void define_stream(py::module_& module) {
  define_stream<float>(module, "_Stream32");
  define_stream<double>(module, "_Stream64");
}

}  // namespace fastlstm
