// The timesteps that each sequence of a batch runs, after applying lengths, mask and reset.
//
// A sorted_index is a sequence's position in order of decreasing length, so the active sequences of
// any timestep are a prefix of that order.
#pragma once

#include <cstdint>

#include "runtime/arena.h"

namespace fastlstm {

// One timestep of one sequence.
struct Token {
  Index batch_index;
  Index token_offset;  // the total length of the sequences with a lower batch_index
  Index step;          // in the processing order of the direction
  Index position;      // among the sequence's unmasked tokens, in time order
  Index time;          // on the time axis of x, including masked timesteps
  bool is_reset;       // if true, the previous state is zero
};

class BatchLayout {
 public:
  BatchLayout(const Batch& batch, Arena& arena);

  Index batch_size() const { return batch_size_; }
  Index timestep_count() const { return timestep_count_; }
  Index active_batch_size() const { return active_batch_size_; }  // the sequences of nonzero length
  Index max_length() const { return active_batch_size_ ? get_length(0) : 0; }
  Index token_count() const { return token_count_; }
  bool has_padding() const { return token_count_ < timestep_count_ * batch_size_; }

  Index to_batch_index(Index sorted_index) const {
    return sorted_order_ ? sorted_order_[sorted_index] : sorted_index;
  }
  Index get_length(Index sorted_index) const {
    return lengths_ ? lengths_[to_batch_index(sorted_index)] : timestep_count_;
  }

  Token get_token(Index sorted_index, Index step, bool is_reverse) const {
    const Index batch_index = to_batch_index(sorted_index);
    const Index position = is_reverse ? get_length(sorted_index) - 1 - step : step;
    return {.batch_index = batch_index,
            .token_offset = get_token_offset(batch_index),
            .step = step,
            .position = position,
            .time = get_time(batch_index, position),
            .is_reset = is_reset(batch_index, position + is_reverse, is_reverse)};
  }

  // Returns true if the batch has no lengths, mask or reset.
  bool is_regular() const { return !lengths_; }
  // Returns the total length of the sequences before `batch_index`.
  Index get_token_offset(Index batch_index) const {
    return token_offsets_ ? token_offsets_[batch_index] : batch_index * timestep_count_;
  }

  bool ends_with_reset(Index sorted_index, bool is_reverse) const {
    return is_reset(to_batch_index(sorted_index), is_reverse ? 0 : get_length(sorted_index),
                    is_reverse);
  }
  bool has_resets() const { return resets_; }

  // Returns the prefix of `sorted_range` that is active at `step`. The search for its end starts at
  // `end_hint`.
  Range get_active_range(Range sorted_range, Index step, Index end_hint) const {
    while (end_hint < sorted_range.end && get_length(end_hint) > step) ++end_hint;
    while (end_hint > sorted_range.begin && get_length(end_hint - 1) <= step) --end_hint;
    return {sorted_range.begin, end_hint};
  }

  // Returns one of `shard_count` ranges of sorted indices with nearly equal token counts.
  Range get_shard_range(Index shard_index, Index shard_count) const;

  // Calls body(time) for each padded or masked timestep of the sequence.
  template <class Body>
  void for_each_padded_timestep(Index sorted_index, Body body) const {
    for (Index t = 0, position = 0; t < timestep_count_; ++t) {
      if (position < get_length(sorted_index) &&
          get_time(to_batch_index(sorted_index), position) == t) {
        ++position;
      } else {
        body(t);
      }
    }
  }

 private:
  // A reset at time t applies between t - 1 and t, so a reset at time 0 does not affect the reverse
  // direction.
  enum ResetDirection : std::uint8_t { kForward = 1, kReverse = 2 };

  Index get_time(Index batch_index, Index position) const {
    return token_times_ ? token_times_[batch_index * timestep_count_ + position] : position;
  }
  bool is_reset(Index batch_index, Index boundary, bool is_reverse) const {
    return resets_ && resets_[batch_index * (timestep_count_ + 1) + boundary] &
                          (is_reverse ? kReverse : kForward);
  }
  Index index_sequence(const Batch& batch, Index batch_index);

  Index timestep_count_;
  Index batch_size_;
  Index active_batch_size_;
  Index token_count_;
  Index* sorted_order_ = nullptr;   // sorted_index to batch_index
  Index* lengths_ = nullptr;        // indexed by batch_index
  Index* token_offsets_ = nullptr;  // indexed by batch_index
  Index* token_times_ = nullptr;    // indexed by (batch_index, position)
  // Indexed by (batch_index, boundary), where boundary p precedes position p.
  std::uint8_t* resets_ = nullptr;
};

}  // namespace fastlstm
