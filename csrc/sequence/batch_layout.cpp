#include "sequence/batch_layout.h"

#include <algorithm>
#include <numeric>

namespace fastlstm {

static bool is_set(const Sequence<const std::uint8_t>& flags, Index time, Index batch_index) {
  return flags.data[time * flags.time_stride + batch_index * flags.row_stride];
}

Index Batch::tokens() const {
  if (!lengths) return multiply_sizes({steps, rows});
  Index count = 0;
  for (Index batch_index = 0; batch_index < rows; ++batch_index)
    count += std::clamp<Index>(lengths[batch_index], 0, steps);
  return count;
}

BatchLayout::BatchLayout(const Batch& batch, Arena& arena)
    : timestep_count_(batch.steps),
      batch_size_(batch.rows),
      active_batch_size_(batch.steps ? batch.rows : 0),
      token_count_(multiply_sizes({batch.steps, batch.rows})) {
  if (!batch.lengths && !batch.mask.data && !batch.reset.data) return;
  if (batch.mask.data) token_times_ = arena.allocate<Index>(batch_size_, timestep_count_);
  if (batch.reset.data) resets_ = arena.allocate<std::uint8_t>(batch_size_, timestep_count_ + 1);
  lengths_ = arena.allocate<Index>(batch_size_);
  token_offsets_ = arena.allocate<Index>(batch_size_);
  active_batch_size_ = token_count_ = 0;
  for (Index batch_index = 0; batch_index < batch_size_; ++batch_index) {
    token_offsets_[batch_index] = token_count_;
    lengths_[batch_index] = index_sequence(batch, batch_index);
    active_batch_size_ += lengths_[batch_index] > 0;
    token_count_ += lengths_[batch_index];
  }
  sorted_order_ = arena.allocate<Index>(batch_size_);
  std::iota(sorted_order_, sorted_order_ + batch_size_, 0);
  std::sort(sorted_order_, sorted_order_ + batch_size_, [&](Index a, Index b) {
    return lengths_[a] != lengths_[b] ? lengths_[a] > lengths_[b] : a < b;
  });
}

// Fills token_times_ and resets_ for one sequence, and returns its number of unmasked timesteps.
Index BatchLayout::index_sequence(const Batch& batch, Index batch_index) {
  const Index length = batch.lengths
                           ? std::clamp<Index>(batch.lengths[batch_index], 0, timestep_count_)
                           : timestep_count_;
  if (!token_times_ && !resets_) return length;
  Index count = 0;
  std::uint8_t reset = 0;
  for (Index t = 0; t < length; ++t) {
    if (resets_ && is_set(batch.reset, t, batch_index)) reset |= t ? kForward | kReverse : kForward;
    if (token_times_ && !is_set(batch.mask, t, batch_index)) continue;
    if (token_times_) token_times_[batch_index * timestep_count_ + count] = t;
    if (resets_) resets_[batch_index * (timestep_count_ + 1) + count] = std::exchange(reset, 0);
    ++count;
  }
  if (resets_) resets_[batch_index * (timestep_count_ + 1) + count] = reset;
  return count;
}

Range BatchLayout::get_shard_range(Index shard_index, Index shard_count) const {
  if (!lengths_ || shard_count == 1)
    return partition_range({0, active_batch_size_}, shard_index, shard_count);
  const Range token_range = partition_range({0, token_count_}, shard_index, shard_count);
  // A sequence belongs to the shard that contains its middle token.
  Range sorted_range{0, 0};
  for (Index sorted_index = 0, preceding_tokens = 0; sorted_index < active_batch_size_;
       preceding_tokens += get_length(sorted_index++)) {
    const Index middle_token = preceding_tokens + get_length(sorted_index) / 2;
    sorted_range.begin += middle_token < token_range.begin;
    sorted_range.end += middle_token < token_range.end;
  }
  return sorted_range;
}

}  // namespace fastlstm
