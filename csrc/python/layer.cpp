// The bindings of Layer and Config. _fastlstm.pyi documents the methods.
#include <pybind11/native_enum.h>

#include <variant>

#include "python/module.h"
#include "python/weights.h"
#include "runtime/config_encoding.h"

namespace fastlstm {
namespace {

// Holds a float or a double layer, so that Python has one class for both.
class LayerVariant {
 public:
  LayerVariant(const Config& config, const std::string& isa, bool is_float64, bool batch_first)
      : variant_(is_float64 ? Variant(PythonLayer<double>{Layer<double>(config, isa), batch_first})
                            : Variant(PythonLayer<float>{Layer<float>(config, isa), batch_first})) {
  }

  py::dict get_parameter_shapes() const {
    py::dict shapes;
    const auto get_parameters = [](const auto& python_layer) {
      return &python_layer.layer.parameters();
    };
    for (const auto& [name, rows, columns] : *std::visit(get_parameters, variant_)) {
      shapes[name.c_str()] =
          columns ? py::tuple(py::make_tuple(rows, columns)) : py::tuple(py::make_tuple(rows));
    }
    return shapes;
  }

  py::tuple get_tape_size(bool training) const {
    const TapeSize size = std::visit(
        [&](const auto& python_layer) { return python_layer.layer.tape_size(training); }, variant_);
    return py::make_tuple(size.per_token, size.per_early_token, size.per_row, size.extra);
  }

  Index get_tape_length(Index token_count, Index batch_size, bool training, bool keeps_x) const {
    const auto get_size = [&](const auto& python_layer) {
      return python_layer.layer.tape_size(training, keeps_x);
    };
    return std::visit(get_size, variant_).elements(token_count, batch_size);
  }

  py::object allocate_tape(Index token_count, Index batch_size, bool training, bool keeps_x) const {
    const Shape shape = Shape{}.append(get_tape_length(token_count, batch_size, training, keeps_x));
    return std::visit([&]<class T>(const PythonLayer<T>&) { return allocate_array<T>(shape, 0); },
                      variant_);
  }

  py::list get_config_encoding() const {
    py::list encoding;
    const auto get_config = [](const auto& python_layer) { return python_layer.layer.config(); };
    for (const double value : encode_config(std::visit(get_config, variant_)))
      encoding.append(value);
    return encoding;
  }

  py::object bind(const py::list& parameters, bool may_change,
                  const ArrayFormat& array_format) const {
    return std::visit(
        [&]<class T>(const PythonLayer<T>& python_layer) {
          return py::cast(std::make_unique<PythonWeights<T>>(python_layer, parameters, may_change,
                                                             array_format));
        },
        variant_);
  }

 private:
  using Variant = std::variant<PythonLayer<float>, PythonLayer<double>>;

  Variant variant_;
};

void define_enums(py::module_& module) {
  py::native_enum<Cell>(module, "Cell", "enum.Enum")
      .value("LSTM", Cell::kLstm)
      .value("GRU", Cell::kGru)
      .value("RNN", Cell::kRnn)
      .finalize();
  py::native_enum<Precision>(module, "Precision", "enum.Enum")
      .value("FULL", Precision::kFull)
      .value("INT16", Precision::kInt16)
      .value("INT8", Precision::kInt8)
      .finalize();
  py::native_enum<Peephole>(module, "Peephole", "enum.Enum")
      .value("NONE", Peephole::kNone)
      .value("DIAGONAL", Peephole::kDiagonal)
      .value("FULL", Peephole::kFull)
      .finalize();
  py::native_enum<Activation::Kind>(module, "ActivationKind", "enum.Enum")
      .value("IDENTITY", Activation::Kind::kIdentity)
      .value("SIGMOID", Activation::Kind::kSigmoid)
      .value("TANH", Activation::Kind::kTanh)
      .value("RELU", Activation::Kind::kRelu)
      .value("AFFINE", Activation::Kind::kAffine)
      .value("LEAKY_RELU", Activation::Kind::kLeakyRelu)
      .value("THRESHOLDED_RELU", Activation::Kind::kThresholdedRelu)
      .value("SCALED_TANH", Activation::Kind::kScaledTanh)
      .value("HARD_SIGMOID", Activation::Kind::kHardSigmoid)
      .value("ELU", Activation::Kind::kElu)
      .value("SOFTSIGN", Activation::Kind::kSoftsign)
      .value("SOFTPLUS", Activation::Kind::kSoftplus)
      .finalize();
}

void define_config(py::module_& module) {
  py::class_<Activation>(module, "Activation")
      .def(py::init<Activation::Kind, double, double>(), py::arg("kind"), py::arg("alpha"),
           py::arg("beta"));
  py::class_<Config>(module, "Config")
      .def(py::init<>())
      .def_readwrite("cell", &Config::cell)
      .def_readwrite("input_size", &Config::input_size)
      .def_readwrite("hidden_size", &Config::hidden_size)
      .def_readwrite("num_layers", &Config::num_layers)
      .def_readwrite("bias", &Config::bias)
      .def_readwrite("bidirectional", &Config::bidirectional)
      .def_readwrite("reverse", &Config::reverse)
      .def_readwrite("dropout", &Config::dropout)
      .def_readwrite("recurrent_dropout", &Config::recurrent_dropout)
      .def_readwrite("zoneout", &Config::zoneout)
      .def_readwrite("gate_clip", &Config::gate_clip)
      .def_readwrite("layer_norm", &Config::layer_norm)
      .def_readwrite("precision", &Config::precision)
      .def_readwrite("proj_size", &Config::proj_size)
      .def_readwrite("input_gate", &Config::input_gate)
      .def_readwrite("forget_gate", &Config::forget_gate)
      .def_readwrite("output_gate", &Config::output_gate)
      .def_readwrite("coupled", &Config::coupled)
      .def_readwrite("peephole", &Config::peephole)
      .def_readwrite("cell_clip", &Config::cell_clip)
      .def_readwrite("reset_after", &Config::reset_after)
      .def_readwrite("gate_masks", &Config::gate_masks)
      .def("append_activation",
           [](Config& self, Activation activation) { self.activations.push_back(activation); });
}

}  // namespace

void define_layer(py::module_& module) {
  using namespace py::literals;
  define_enums(module);
  define_config(module);
  py::class_<LayerVariant>(module, "Layer")
      .def(py::init<const Config&, const std::string&, bool, bool>(), "config"_a, py::kw_only(),
           "isa"_a, "is_float64"_a, "batch_first"_a)
      .def("get_parameter_shapes", &LayerVariant::get_parameter_shapes)
      .def("get_tape_size", &LayerVariant::get_tape_size, "training"_a)
      .def("get_tape_length", &LayerVariant::get_tape_length, "token_count"_a, "batch_size"_a,
           "training"_a, "keeps_x"_a)
      .def("allocate_tape", &LayerVariant::allocate_tape, "token_count"_a, "batch_size"_a,
           "training"_a, "keeps_x"_a)
      .def("encode_config", &LayerVariant::get_config_encoding)
      .def("bind", &LayerVariant::bind, "parameters"_a, "may_change"_a, "array_format"_a);
}

}  // namespace fastlstm
