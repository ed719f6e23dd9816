// The forward pass on a subset of the sequences of a state, for Stream.
#pragma once

#include "runtime/context.h"
#include "sequence/array_views.h"

namespace fastlstm {

// If state.backup is set, the call must be one timestep. It is then neither split into
// micro-batches nor interrupted.
template <class T>
void run_forward_pass(Context::Impl& context, const Weights<T>& weights, const Call<T>& call,
                      Sequence<const T> x, Sequence<T> y, StateView<T> state);

}  // namespace fastlstm
