// The bindings of the kernels of fastlstm.nn, for contiguous NumPy arrays.
#include "dispatch/dispatch.h"
#include "python/arrays.h"
#include "python/lazy.h"
#include "python/module.h"
#include "training/linear.h"
#include "training/operations.h"

namespace fastlstm {
namespace {

template <class T>
Shape get_shape(py::handle array, int ndim, const char* name) {
  const ArrayView<T> view(array);
  require_compatible(view.ndim() == ndim, name);
  Shape shape;
  for (int axis = 0; axis < ndim; ++axis) shape = shape.append(view.size(axis));
  return shape;
}

// Runs body(operations) with the GIL released.
template <class T, class Body>
void run_training_operation(const KernelTable<T>& kernels, Body body) {
  run_engine([&](Context& context) { body(TrainingOperations<T>{context.impl(), kernels}); });
}

template <class T>
py::object activate(const KernelTable<T>& kernels, const Activation& activation, py::handle x,
                    bool with_derivatives) {
  const Shape shape = get_shape<T>(x, 1, "x");
  const py::object y = allocate_array<T>(shape);
  const py::object derivatives = with_derivatives ? allocate_array<T>(shape) : py::none();
  const T* const source = get_contiguous_data<T>(x, shape, "x");
  T* const destination = get_array_data<T>(y);
  T* const derivative_data = with_derivatives ? get_array_data<T>(derivatives) : nullptr;
  run_training_operation(kernels, [&](auto operations) {
    operations.activate(activation, shape.sizes[0], source, destination, derivative_data);
  });
  return py::make_tuple(y, derivatives);
}

template <class T>
py::object compute_cross_entropy(const KernelTable<T>& kernels, py::handle logits,
                                 py::handle targets, py::handle weights) {
  const Shape shape = get_shape<T>(logits, 2, "logits");
  const Shape row_shape = Shape{}.append(shape.sizes[0]);
  const py::object losses = allocate_array<T>(row_shape);
  const py::object gradients = allocate_array<T>(shape);
  const CrossEntropyParams<T> arguments{
      .class_count = shape.sizes[1],
      .logits = get_contiguous_data<T>(logits, shape, "logits"),
      .targets = get_contiguous_data<std::int64_t>(targets, row_shape, "targets"),
      .weights = get_contiguous_data<T>(weights, row_shape, "weights"),
      .losses = get_array_data<T>(losses),
      .gradients = get_array_data<T>(gradients)};
  run_training_operation(kernels, [&](auto operations) {
    operations.compute_cross_entropy(arguments, shape.sizes[0]);
  });
  return py::make_tuple(losses, gradients);
}

struct AdamSettings {
  double beta1, beta2, learning_rate, epsilon, decay_factor;
};

template <class T>
py::object apply_adam(const KernelTable<T>& kernels, py::handle parameter, py::handle gradient,
                      py::handle first_moment, py::handle second_moment,
                      const AdamSettings& settings) {
  const Shape shape = get_shape<T>(parameter, 1, "parameter");
  const py::object result = allocate_array<T>(shape);
  const AdamParams<T> arguments{
      .parameter = get_contiguous_data<T>(parameter, shape, "parameter"),
      .gradient = get_contiguous_data<T>(gradient, shape, "gradient"),
      .first_moment = get_contiguous_data<T>(first_moment, shape, "mean", /*is_written=*/true),
      .second_moment = get_contiguous_data<T>(second_moment, shape, "square", /*is_written=*/true),
      .result = get_array_data<T>(result),
      .beta1 = T(settings.beta1),
      .one_minus_beta1 = T(1 - settings.beta1),
      .beta2 = T(settings.beta2),
      .one_minus_beta2 = T(1 - settings.beta2),
      .learning_rate = T(settings.learning_rate),
      .epsilon = T(settings.epsilon),
      .decay_factor = T(settings.decay_factor)};
  run_training_operation(
      kernels, [&](auto operations) { operations.apply_adam(arguments, shape.sizes[0]); });
  return result;
}

template <class T>
py::object compute_squared_norm(const KernelTable<T>& kernels, py::handle array) {
  const Shape shape = get_shape<T>(array, 1, "array");
  T* const values = get_contiguous_data<T>(array, shape, "array");
  double sum = 0;
  run_training_operation(kernels, [&](auto operations) {
    sum = operations.compute_squared_norm(shape.sizes[0], values);
  });
  return py::float_(sum);
}

template <class T>
py::object sum_by_label(const KernelTable<T>& kernels, py::handle rows, py::handle labels,
                        Index label_count) {
  const Shape shape = get_shape<T>(rows, 2, "rows");
  T* const source = get_contiguous_data<T>(rows, shape, "rows");
  const auto* label_data =
      get_contiguous_data<std::int64_t>(labels, Shape{}.append(shape.sizes[0]), "labels");
  const py::object sums = allocate_array<T>(Shape{}.append(label_count).append(shape.sizes[1]));
  T* const destination = get_array_data<T>(sums);
  run_training_operation(kernels, [&](auto operations) {
    operations.sum_by_label(shape.sizes[0], shape.sizes[1], source, label_data, label_count,
                            destination);
  });
  return sums;
}

template <class T>
class PythonLinear {
 public:
  PythonLinear(const KernelTable<T>& kernels, py::handle weight, py::handle bias)
      : shape_(get_shape<T>(weight, 2, "weight")),
        array_references_(py::make_tuple(weight, bias)),
        linear_{.kernels = kernels,
                .input_size = shape_.sizes[1],
                .output_size = shape_.sizes[0],
                .weight = get_contiguous_data<T>(weight, shape_, "weight"),
                .bias = bias.is_none() ? nullptr
                                       : get_contiguous_data<T>(
                                             bias, Shape{}.append(shape_.sizes[0]), "bias")} {}

  py::object forward(py::handle x) {
    const Shape row_shape = Shape{}.append(get_shape<T>(x, 2, "x").sizes[0]);
    const T* const source = get_contiguous_data<T>(x, row_shape.append(linear_.input_size), "x");
    const py::object y = allocate_array<T>(row_shape.append(linear_.output_size));
    T* const destination = get_array_data<T>(y);
    const PackedMatrix<T> weight = get_packed_weight(Pass::kForward);
    run_engine([&](Context& context) {
      linear_.forward(context.impl(), weight, row_shape.sizes[0], source, destination);
    });
    return y;
  }

  py::object backward(py::handle x, py::handle dy, bool input_gradient) {
    const Shape row_shape = Shape{}.append(get_shape<T>(x, 2, "x").sizes[0]);
    const T* const x_data = get_contiguous_data<T>(x, row_shape.append(linear_.input_size), "x");
    const T* const dy_data =
        get_contiguous_data<T>(dy, row_shape.append(linear_.output_size), "dy");
    const py::object dx =
        input_gradient ? allocate_array<T>(row_shape.append(linear_.input_size)) : py::none();
    const py::object d_weight = allocate_array<T>(shape_);
    const py::object d_bias =
        linear_.bias ? allocate_array<T>(Shape{}.append(linear_.output_size)) : py::none();
    const auto get_data_or_null = [](py::handle array) {
      return array.is_none() ? nullptr : get_array_data<T>(array);
    };
    T* const destination[] = {get_data_or_null(dx), get_data_or_null(d_weight),
                              get_data_or_null(d_bias)};
    const PackedMatrix<T> weight =
        input_gradient ? get_packed_weight(Pass::kBackward) : PackedMatrix<T>{};
    run_engine([&](Context& context) {
      if (input_gradient)
        linear_.compute_input_gradient(context.impl(), weight, row_shape.sizes[0], dy_data,
                                       destination[0]);
      linear_.compute_parameter_gradients(context.impl(), row_shape.sizes[0], x_data, dy_data,
                                          destination[1], destination[2]);
    });
    return py::make_tuple(dx, d_weight, d_bias);
  }

 private:
  struct PackedWeight {
    Arena memory{&get_process_runtime().memory_pool};
    PackedMatrix<T> weight;
  };

  // Packs the weight on first use.
  PackedMatrix<T> get_packed_weight(Pass pass) {
    const auto pack = [&] {
      auto result = std::make_unique<PackedWeight>();
      run_engine([&](Context& context) {
        result->weight = linear_.pack(context.impl(), pass, result->memory);
      });
      return result;
    };
    return packed_[int(pass)].get_or_compute(pack).weight;
  }

  Shape shape_;
  py::object array_references_;
  Linear<T> linear_;
  Lazy<PackedWeight> packed_[2];  // indexed by Pass
};

// Calls body(kernels) with the kernels for the dtype of `array`.
template <class Body>
py::object dispatch_on_dtype(py::handle array, const std::string& isa, Body body) {
  const FloatKernelTables& table = find_isa_kernels(isa).float_table;
  return ArrayView<double>(array).ndim() < 0 ? body(table.float32) : body(table.float64);
}

template <class T>
void define_linear(py::module_& module, const char* name) {
  py::class_<PythonLinear<T>>(module, name)
      .def("forward", &PythonLinear<T>::forward)
      .def("backward", &PythonLinear<T>::backward);
}

}  // namespace

void define_training(py::module_& module) {
  using Isa = const std::string&;
  using Array = py::handle;
  define_linear<float>(module, "_Linear32");
  define_linear<double>(module, "_Linear64");
  module.attr("Linear") = module.attr("_Linear32") | module.attr("_Linear64");
  module.def("create_linear", [](Isa isa, Array weight, Array bias) {
    return dispatch_on_dtype(weight, isa, [&]<class T>(const KernelTable<T>& kernels) {
      return py::cast(std::make_unique<PythonLinear<T>>(kernels, weight, bias));
    });
  });
  module.def("activate", [](Isa isa, Activation activation, Array x, bool with_derivatives) {
    return dispatch_on_dtype(
        x, isa, [&](auto& kernels) { return activate(kernels, activation, x, with_derivatives); });
  });
  module.def("cross_entropy", [](Isa isa, Array logits, Array targets, Array weights) {
    return dispatch_on_dtype(logits, isa, [&](auto& kernels) {
      return compute_cross_entropy(kernels, logits, targets, weights);
    });
  });
  module.def("adam", [](Isa isa, Array parameter, Array gradient, Array first_moment,
                        Array second_moment, double beta1, double beta2, double learning_rate,
                        double epsilon, double decay_factor) {
    const AdamSettings settings{beta1, beta2, learning_rate, epsilon, decay_factor};
    return dispatch_on_dtype(parameter, isa, [&](auto& kernels) {
      return apply_adam(kernels, parameter, gradient, first_moment, second_moment, settings);
    });
  });
  module.def("compute_squared_norm", [](Isa isa, Array array) {
    return dispatch_on_dtype(array, isa,
                             [&](auto& kernels) { return compute_squared_norm(kernels, array); });
  });
  module.def("sum_by_label", [](Isa isa, Array rows, Array labels, Index label_count) {
    return dispatch_on_dtype(
        rows, isa, [&](auto& kernels) { return sum_by_label(kernels, rows, labels, label_count); });
  });
}

}  // namespace fastlstm
