# Steps a fastlstm stream from Cython without the GIL. Build with fastlstm.get_include() among the
# include directories. docs/streaming.md has an example.

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t


cdef extern from "fastlstm.h" nogil:
    const char* CAPSULE_NAME "FASTLSTM_CAPSULE_NAME"

    enum:
        OK "FASTLSTM_OK"
        BAD_ARGUMENT "FASTLSTM_BAD_ARGUMENT"
        FAILED "FASTLSTM_FAILED"
        BUSY "FASTLSTM_BUSY"

    ctypedef struct Stream "fastlstm_stream":
        int item_size
        Py_ssize_t batch_size
        Py_ssize_t input_size
        Py_ssize_t output_size
        int (*advance)(
            const Stream*, const void*, void*, Py_ssize_t, const int64_t*, Py_ssize_t
        ) noexcept nogil
        int (*reset)(const Stream*, const int64_t*, Py_ssize_t) noexcept nogil


ctypedef fused real:
    float
    double


# Requires the GIL. The result is valid for the lifetime of `stream`.
cdef inline Stream* get_stream(object stream) except NULL:
    return <Stream*> PyCapsule_GetPointer(stream.capsule(), CAPSULE_NAME)


# x has shape (steps, count, input_size) and y has shape (steps, count, output_size), both
# contiguous. `rows` holds `count` distinct batch indices. For advance, step and reset, the state is
# unchanged unless the result is OK.
cdef inline int advance(
    Stream* stream, const real* x, real* y, Py_ssize_t steps, const int64_t* rows, Py_ssize_t count
) noexcept nogil:
    if <int> sizeof(real) != stream.item_size:
        return BAD_ARGUMENT
    return stream.advance(stream, x, y, steps, rows, count)


# Runs one timestep of all sequences.
cdef inline int step(Stream* stream, const real* x, real* y) noexcept nogil:
    return advance(stream, x, y, 1, NULL, stream.batch_size)


cdef inline int reset(Stream* stream) noexcept nogil:
    return stream.reset(stream, NULL, stream.batch_size)
