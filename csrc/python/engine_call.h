// Runs an engine call from Python, on the process-wide runtime.
#pragma once

#include "python/gil.h"
#include "runtime/process_runtime.h"

namespace fastlstm {

// Must be called once, at import.
void initialize_torch_detection();
// Switches the executor to OpenMP's pool once `torch` is in sys.modules. Requires an attached
// Python thread state.
void detect_torch_import();

// Runs body(context) with the GIL released, unless keeps_gil is true.
template <class Body>
void run_engine(Body body, bool keeps_gil = false) {
  detect_torch_import();
  run_without_gil([&] { body(ScopedContext(check_python_signals).get()); }, keeps_gil);
}

}  // namespace fastlstm
