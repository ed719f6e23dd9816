#include "python/engine_call.h"

#include <atomic>

namespace fastlstm {

static PyObject* torch_module_name = nullptr;  // never released
static std::atomic<bool> has_detected_torch{false};

void initialize_torch_detection() { torch_module_name = PyUnicode_InternFromString("torch"); }

void detect_torch_import() {
  if (has_detected_torch || PyDict_Contains(PyImport_GetModuleDict(), torch_module_name) != 1)
    return;
  get_process_runtime().executor.use_openmp_threads();
  has_detected_torch = true;
}

}  // namespace fastlstm
