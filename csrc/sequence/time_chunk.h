// The pointer arrays of consecutive timesteps of a job, from which the kernels read their rows.
#pragma once

#include <algorithm>

#include "sequence/job.h"

namespace fastlstm {

// Below this batch size, the hardware prefetcher can track the stream of every sequence, and the
// microkernels do not prefetch.
constexpr Index kMinBatchToPrefetch = 4;

// Consecutive timesteps of one batch block, as arrays indexed by token. Each thread fills its own
// copy.
template <class T>
class TimeChunk {
 public:
  TimeChunk(Index capacity, Index zero_count, Arena& arena)
      : capacity_(capacity),
        step_ends_(arena.allocate<Index>(2, capacity)),
        time_indices_(step_ends_ + capacity),
        random_keys_(arena.allocate<std::uint64_t>(capacity)),
        pointers_(arena.allocate<T*>(2 * kBufferKindCount + 1, capacity)),
        zeros_(arena.allocate<T>(zero_count)) {
    std::fill_n(zeros_, zero_count, 0);
  }

  T** values(int buffer_kind) const { return pointers_ + buffer_kind * capacity_; }
  T** gradients(int buffer_kind) const { return values(kBufferKindCount + buffer_kind); }
  T** outputs() const { return values(2 * kBufferKindCount); }
  const Index* time_indices() const { return time_indices_; }
  T* zeros() const { return zeros_; }  // the size of one state buffer

  RowPointers<T> values(const BufferView& view, Index first_token) const {
    return {values(view.buffer_kind) + first_token, view.offset};
  }

  Index step_count() const { return step_count_; }
  Index token_count() const { return step_ends_[step_count_ - 1]; }
  Range get_step_tokens(Index step) const {
    return {step ? step_ends_[step - 1] : 0, step_ends_[step]};
  }

  // Adds timesteps from `step` toward `stop_step` until the capacity is reached, and returns the
  // first timestep that was not added. In the backward pass, a time chunk holds whole tape
  // segments. set_pointers(index, sorted_index, token, active_count) writes `pointer_arrays`, which
  // differ between the forward and backward loops.
  template <class SetPointers>
  Index fill(const Job<T>& job, T* gate_scratch, Range batch_block, Index step, Index stop_step,
             std::initializer_list<T**> pointer_arrays, SetPointers set_pointers) {
    const Index step_delta = step < stop_step ? 1 : -1;
    const Index segment_steps = step_delta > 0 ? 1 : job.tape.segment_steps();
    const bool is_regular = job.batch_layout.is_regular() && !job.program.has_random_masks;
    Range active = batch_block;
    Index token_end = 0;
    for (step_count_ = 0; step != stop_step; step += step_delta) {
      active = job.batch_layout.get_active_range(batch_block, step, active.end);
      if (token_end > 0 && ((step + 1) & (segment_steps - 1)) == 0) {
        const Range max_active =
            job.batch_layout.get_active_range(batch_block, step + 1 - segment_steps, active.end);
        if (token_end + segment_steps * size(max_active) > capacity_) break;
      }
      // In a regular batch, pointers have a constant stride between sequences and between segments,
      // so most can be extrapolated. Only the first timestep may differ.
      const Index explicit_count = !is_regular                             ? size(active)
                                   : step_count_ > 2 * kCheckpointInterval ? 0
                                   : size(active) > kMaxExplicitSequences  ? 2
                                                                           : size(active);
      for (Index n = 0; n < explicit_count; ++n) {
        const Token token = job.batch_layout.get_token(active.begin + n, step, job.is_reverse);
        set_common_pointers(job, gate_scratch, token_end + n, token);
        set_pointers(token_end + n, active.begin + n, token, size(active));
      }
      if (0 < explicit_count && explicit_count < size(active))
        extrapolate_tokens(job, pointer_arrays,
                           {token_end + explicit_count, token_end + size(active)}, 1);
      step_ends_[step_count_++] = token_end += size(active);
    }
    if (is_regular && step_count_ > 2 * kCheckpointInterval + 1) {
      extrapolate_tokens(job, pointer_arrays, {step_ends_[2 * kCheckpointInterval], token_end},
                         kCheckpointInterval * size(batch_block));
    }
    return step;
  }

  PointwiseArguments<T> make_arguments() const {
    PointwiseArguments<T> arguments{.tokens = {},
                                    .units = {},
                                    .values = {},
                                    .gradients = {},
                                    .random_keys = random_keys_,
                                    .time_indices = time_indices_};
    for (int buffer_kind = 0; buffer_kind < kBufferKindCount; ++buffer_kind) {
      arguments.values[buffer_kind] = values(buffer_kind);
      arguments.gradients[buffer_kind] = gradients(buffer_kind);
    }
    return arguments;
  }

 private:
  static constexpr Index kMaxExplicitSequences = 4;

  void set_common_pointers(const Job<T>& job, T* gate_scratch, Index i, const Token& token) {
    values(kGateScratch)[i] = gate_scratch + i * job.program.gate_scratch_size;
    values(kParameters)[i] = job.weights.vector_parameters;
    if (!job.tape) return;
    values(kSavedActivations)[i] =
        job.tape.get_segment(token.batch_index, token.token_offset, token.step) +
        job.tape.get_saved_offset(token.step);
    time_indices_[i] = token.time;
    if (job.program.has_random_masks) random_keys_[i] = mix_key(job.random_key, token.batch_index);
  }

  // Computes the pointers of `tokens` linearly from those that are one and two `period`s earlier.
  void extrapolate_tokens(const Job<T>& job, std::initializer_list<T**> pointer_arrays,
                          Range tokens, Index period) {
    const auto extrapolate_pointers = [=](auto* items) {
      if (period == 1) {
        auto item = items[tokens.begin - 1];
        const Index stride = item - items[tokens.begin - 2];
        for (Index i = tokens.begin; i < tokens.end; ++i) items[i] = item += stride;
        return;
      }
      for (Index i = tokens.begin; i < tokens.end; ++i) {
        items[i] = items[i - period] + (items[i - period] - items[i - 2 * period]);
      }
    };
    for (T** const pointers : pointer_arrays) extrapolate_pointers(pointers);
    extrapolate_pointers(values(kGateScratch));
    extrapolate_pointers(values(kParameters));
    if (!job.tape) return;
    extrapolate_pointers(values(kSavedActivations));
    extrapolate_pointers(time_indices_);
  }

  Index capacity_;
  Index step_count_ = 0;
  Index* step_ends_;
  Index* time_indices_;
  std::uint64_t* random_keys_;
  T** pointers_;
  T* zeros_;
};

// Returns a prefetch request for the tape segments that are `segment_offset` segments from those of
// `tokens`. Each timestep of a segment prefetches an equal part of the sequences.
template <class T>
typename PrefetchQueue<T>::Request make_tape_prefetch_request(const Tape<T>& tape,
                                                              const TimeChunk<T>& time_chunk,
                                                              Range tokens, Index step,
                                                              Index segment_offset) {
  if (!tape || step + segment_offset * tape.segment_steps() < 0) return {};
  const Range prefetched_tokens =
      partition_range(tokens, tape.get_step_in_segment(step), tape.segment_steps());
  return {{time_chunk.values(kSavedActivations) + prefetched_tokens.begin,
           segment_offset * tape.segment_size() - tape.get_saved_offset(step)},
          size(prefetched_tokens),
          tape.segment_size()};
}

}  // namespace fastlstm
