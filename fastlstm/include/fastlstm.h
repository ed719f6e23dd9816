/* Steps a fastlstm stream from compiled code, without the GIL. No library has to be linked.
 * fastlstm/capi.pxd wraps this for Cython. */
#ifndef FASTLSTM_H
#define FASTLSTM_H

#include <stddef.h>
#include <stdint.h>

/* Later versions only add fields at the end. */
#define FASTLSTM_INTERFACE_VERSION 1
/* The name of the PyCapsule that Stream.capsule() returns. */
#define FASTLSTM_CAPSULE_NAME "fastlstm.stream"

/* The state is unchanged unless the result is FASTLSTM_OK. FASTLSTM_BUSY means that another thread
 * is using the stream. */
enum { FASTLSTM_OK = 0, FASTLSTM_BAD_ARGUMENT = -1, FASTLSTM_FAILED = -2, FASTLSTM_BUSY = -3 };

/* Valid for the lifetime of the Python stream. */
typedef struct fastlstm_stream fastlstm_stream;

struct fastlstm_stream {
  int version;
  int item_size; /* 4 for float, 8 for double */
  ptrdiff_t batch_size;
  ptrdiff_t input_size;
  ptrdiff_t output_size;
  void* owner; /* private */

  /* x has shape (steps, count, input_size) and y has shape (steps, count, output_size). Both are
   * contiguous, and they must not overlap. `rows` holds `count` distinct batch indices. NULL
   * selects all sequences, and requires count == batch_size. */
  int (*advance)(const fastlstm_stream* stream, const void* x, void* y, ptrdiff_t steps,
                 const int64_t* rows, ptrdiff_t count);
  int (*reset)(const fastlstm_stream* stream, const int64_t* rows, ptrdiff_t count);
};

#endif
