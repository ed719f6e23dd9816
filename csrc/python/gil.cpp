#include "python/gil.h"

#include "platform/process.h"

namespace fastlstm {

static unsigned long main_thread_id;

void record_main_thread() {
  const pybind11::object thread = pybind11::module_::import("threading").attr("main_thread")();
  main_thread_id = thread.attr("ident").cast<unsigned long>();
  register_fork_handlers({.in_child = [] { main_thread_id = PyThread_get_thread_ident(); }});
}

bool check_python_signals(void*) {
  if (PyThread_get_thread_ident() != main_thread_id) return false;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

}  // namespace fastlstm
