// The XLA FFI handlers of the forward and backward passes. fastlstm/jax/_calls.py builds the calls.
//
// Attributes: `config` (see runtime/config_encoding.h), `isa`, and `options` (batch_first,
// last_only).
// Forward arguments: x, h, c, lengths, mask, reset, seed and the parameters.
// Forward results: y, h, c and the tape.
// Backward arguments: those of forward, with h and c replaced by the gradients of the final state,
// then the tape and the gradient of y.
// Backward results: the gradients of x, h, c and the parameters.
//
// An absent argument or result has shape (0,).
#pragma once

#include "jax/xla_ffi.h"

namespace fastlstm {

xla::Error* xla_forward(xla::CallFrame* frame);
xla::Error* xla_backward(xla::CallFrame* frame);

}  // namespace fastlstm
