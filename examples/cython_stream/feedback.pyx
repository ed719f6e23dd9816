"""A simulation loop that steps a stream without the GIL: each output is the next input."""

import numpy as np

from fastlstm cimport capi


def simulate(stream, initial_input, Py_ssize_t step_count):
    """Returns `initial_input` followed by `step_count` outputs of a stream with batch size 1."""
    cdef capi.Stream* handle = capi.get_stream(stream)
    if handle.batch_size != 1:
        raise ValueError(f"stream has batch_size {handle.batch_size}, expected 1")
    if handle.output_size != handle.input_size:
        raise ValueError(
            f"stream has output_size {handle.output_size}, expected input_size {handle.input_size}"
        )
    trajectory = np.empty((step_count + 1, handle.input_size), np.float32)
    trajectory[0] = initial_input

    cdef float[:, ::1] view = trajectory
    cdef Py_ssize_t t = 0
    with nogil:
        while t < step_count and capi.step(handle, &view[t, 0], &view[t + 1, 0]) == capi.OK:
            t += 1
    if t < step_count:
        raise RuntimeError(f"capi.step failed at step {t}; the layer's dtype must be float32")
    return trajectory
