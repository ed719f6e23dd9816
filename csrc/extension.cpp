// The entry point of the extension module `_fastlstm`, which exports the Python and XLA bindings.
#include "jax/handlers.h"
#include "python/module.h"

PYBIND11_MODULE(_fastlstm, module, pybind11::mod_gil_not_used()) {
  fastlstm::define_python_api(module);
  module.attr("XLA_FORWARD") = pybind11::capsule(reinterpret_cast<void*>(fastlstm::xla_forward));
  module.attr("XLA_BACKWARD") = pybind11::capsule(reinterpret_cast<void*>(fastlstm::xla_backward));
}
