// The Python API of the extension module, which _fastlstm.pyi documents.
#pragma once

#include <pybind11/pybind11.h>

#include "fastlstm/engine.h"

namespace fastlstm {

// Initializes the bindings, and calls each of the functions below.
void define_python_api(pybind11::module_& module);

void define_layer(pybind11::module_& module);
void define_weights(pybind11::module_& module);
void define_stream(pybind11::module_& module);
void define_training(pybind11::module_& module);

}  // namespace fastlstm
