// Releases the GIL around engine calls, and checks for signals during them.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "fastlstm/engine.h"

namespace fastlstm {

void record_main_thread();

// An interrupt check. On the main thread, it runs Python's signal handlers and returns true if one
// raised an exception.
bool check_python_signals(void*);

// Short calls should set keeps_gil: if another Python thread is busy, reacquiring the GIL takes
// milliseconds.
template <class Body>
void run_without_gil(Body body, bool keeps_gil = false) {
  try {
    std::optional<pybind11::gil_scoped_release> gil_release;
    if (!keeps_gil) gil_release.emplace();
    body();
  } catch (const Interrupted&) {
    throw pybind11::error_already_set();
  }
}

}  // namespace fastlstm
