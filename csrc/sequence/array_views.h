// Views that map a token to its features, and a sequence to its state.
#pragma once

#include "sequence/batch_layout.h"

namespace fastlstm {

// A view of features, indexed by token. `data` is null if the array is absent.
template <class T>
struct TokenArray {
  T* data = nullptr;
  Index time_stride = 0;
  Index batch_stride = 0;
  // A buffer between layers omits masked timesteps, and may hold only the layer time block that
  // starts at first_step.
  Index Token::* time_key = &Token::time;
  Index first_step = 0;
  // With &Token::token_offset, the sequences are packed without padding.
  Index Token::* batch_key = &Token::batch_index;

  // Wraps a caller's array. If last_only, it has no time axis, so all timesteps map to the same
  // address.
  template <class MaybeConst>
  static TokenArray create(const Sequence<MaybeConst>& array, const Batch& batch,
                           bool last_only = false) {
    T* const data = const_cast<T*>(array.data);
    if (last_only) return {data, 0, array.row_stride};
    if (!batch.end_to_end) return {data, array.time_stride, array.row_stride};
    return {.data = data,
            .time_stride = array.time_stride,
            .batch_stride = array.time_stride,
            .batch_key = &Token::token_offset};
  }

  bool is_packed() const { return batch_key == &Token::token_offset; }

  T* at(Index time, Index batch_index) const {
    return data + time * time_stride + batch_index * batch_stride;
  }
  T* at(const Token& token) const { return at(token.*time_key - first_step, token.*batch_key); }

  TokenArray offset_by_features(Index feature) const {
    TokenArray result = *this;
    if (data) result.data += feature;
    return result;
  }
  // Returns the view without its leading sequences, which `skipped` describes.
  TokenArray skip_sequences(const Batch& skipped) const {
    return offset_by_features(batch_stride * (is_packed() ? skipped.tokens() : skipped.rows));
  }
};

// A view of the state, or of its gradient, for the sequences of one batch.
template <class T>
struct StateView {
  State<T> state;
  Index batch_size;  // of `state`
  // Maps the batch's sequences to those of `state`; null is the identity.
  const Index* batch_indices = nullptr;
  Index first_index = 0;  // added to the batch index before that mapping
  // If not null, loading a sequence's state also copies it here. The shape is (sublayer, batch,
  // unit).
  const StateView* backup = nullptr;

  T* at(std::size_t component, Index width, Index sublayer, Index batch_index) const {
    const Index state_index =
        batch_indices ? batch_indices[first_index + batch_index] : first_index + batch_index;
    return (component == 0 ? state.h : state.c) + (sublayer * batch_size + state_index) * width;
  }
};

}  // namespace fastlstm
