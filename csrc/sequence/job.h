// The arguments of a time loop.
#pragma once

#include "sequence/tape.h"
#include "sequence/weights.h"

namespace fastlstm {

// One sublayer, applied to one shard of the batch.
template <class T>
struct Job {
  const Program& program;
  const BatchLayout& batch_layout;
  Index sublayer;
  Index direction;
  bool is_reverse;  // runs from the last timestep to the first
  std::uint64_t random_key;
  Tape<T> tape;
  SublayerWeights<T> weights = {};
  const StateView<T>* state = nullptr;
  Index shard = 0;
  Range sorted_range = {};

  // The caller sets `weights`, `state`, `shard` and `sorted_range`.
  static Job create(const LayerDescription& layer, const Call<T>& call,
                    const BatchLayout& batch_layout, Index stacked_layer, Index direction) {
    const Index sublayer = stacked_layer * layer.directions + direction;
    return {.program = select_programs(layer, call, batch_layout)[sublayer],
            .batch_layout = batch_layout,
            .sublayer = sublayer,
            .direction = direction,
            .is_reverse = layer.is_reverse(direction),
            .random_key = mix_key(call.seed, sublayer),
            .tape = Tape<T>::create(layer, call, batch_layout, sublayer)};
  }
};

}  // namespace fastlstm
