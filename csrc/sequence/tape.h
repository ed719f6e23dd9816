// The tape is laid out by sublayer, then by sequence, then by segment. A segment is one state
// buffer, the checkpoint, followed by the saved activations of the next segment_steps() timesteps.
// The backward pass recomputes the state buffers between checkpoints. If the program cannot
// recompute, a segment has one timestep.
#pragma once

#include "sequence/array_views.h"
#include "sequence/layer.h"
#include "sequence/planner.h"

namespace fastlstm {

template <class T>
const ProgramSet& select_programs(const LayerDescription& layer, const Call<T>& call,
                                  const BatchLayout& batch_layout) {
  if (!call.tape) return layer.programs(ProgramMode::kInference);
  return layer.programs(call.training ? ProgramMode::kTraining : ProgramMode::kEvaluation,
                        batch_layout.token_count());
}

inline Index get_segment_steps(const Program& program) {
  return program.can_recompute ? kCheckpointInterval : 1;
}

// One sublayer's part of a tape. It converts to false if the call has no tape.
template <class T>
class Tape {
 public:
  Tape() = default;
  // Computes the sizes, without any data.
  Tape(const Program& program, bool has_input)
      : has_input_(has_input),
        segment_steps_(get_segment_steps(program)),
        state_buffer_size_(program.state_buffer_size),
        input_offset_(program.saved_activations_size),
        saved_size_(program.saved_activations_size +
                    (has_input ? round_up(program.input_width(), kLineElements) : 0)),
        elements_per_token_(
            saved_size_ + round_up(ceil_div(state_buffer_size_, segment_steps_), kLineElements)) {}

  // The segments start at a cache line. The first byte stores their offset, so that a copy of the
  // tape is valid at any address.
  static void initialize(T* tape) {
    const auto next = reinterpret_cast<Index>(tape + 1);
    *tape = 0;
    *reinterpret_cast<std::uint8_t*>(tape) =
        std::uint8_t((round_up(next, kCacheLineBytes) - next) / sizeof(T));
  }

  static Tape create(const LayerDescription& layer, const ProgramSet& programs, Index sublayer,
                     bool keeps_x) {
    return {programs[sublayer], keeps_x || sublayer >= layer.directions};
  }

  static Tape create(const LayerDescription& layer, const Call<T>& call,
                     const BatchLayout& batch_layout, Index sublayer) {
    if (!call.tape) return {};
    const ProgramSet& programs = select_programs(layer, call, batch_layout);
    T* data = call.tape + 1 + *reinterpret_cast<const std::uint8_t*>(call.tape) % kLineElements;
    for (Index preceding = 0; preceding < sublayer; ++preceding) {
      const Tape preceding_tape = create(layer, programs, preceding, call.tape_keeps_x);
      data += preceding_tape.elements_per_token() * batch_layout.token_count() +
              preceding_tape.elements_per_sequence() * batch_layout.batch_size();
    }
    Tape tape = create(layer, programs, sublayer, call.tape_keeps_x);
    tape.data_ = data;
    // A stride of an odd number of cache lines maps equal-length sequences to different cache sets.
    const Index line_count =
        (tape.elements_per_token_ * batch_layout.timestep_count() + tape.state_buffer_size_) /
        kLineElements;
    tape.sequence_overhead_ = tape.state_buffer_size_ + (line_count % 2 ? 0 : kLineElements);
    return tape;
  }

  Index elements_per_token() const { return elements_per_token_; }
  Index elements_per_sequence() const { return state_buffer_size_ + kLineElements; }

  explicit operator bool() const { return data_; }
  // If has_input(), each token's input is stored input_offset() elements after the start of its
  // saved activations.
  bool has_input() const { return has_input_; }
  Index input_offset() const { return input_offset_; }
  Index segment_steps() const { return segment_steps_; }
  Index segment_size() const { return state_buffer_size_ + segment_steps_ * saved_size_; }

  // Returns step % segment_steps().
  Index get_step_in_segment(Index step) const { return step & (segment_steps_ - 1); }
  // Returns the offset of a timestep's saved activations within its segment.
  Index get_saved_offset(Index step) const {
    return state_buffer_size_ + get_step_in_segment(step) * saved_size_;
  }
  // Returns the segment that contains `step`. It starts with the state before its first timestep.
  T* get_segment(Index batch_index, Index token_offset, Index step) const {
    const Index segment_index =
        segment_steps_ == 1 ? step : Index(std::size_t(step) / kCheckpointInterval);
    return data_ + token_offset * elements_per_token_ + batch_index * sequence_overhead_ +
           segment_index * segment_size();
  }

 private:
  static constexpr Index kLineElements = kCacheLineBytes / sizeof(T);

  T* data_ = nullptr;
  bool has_input_ = false;
  Index segment_steps_ = 1;
  Index state_buffer_size_ = 0;
  Index input_offset_ = 0;
  Index saved_size_ = 0;
  Index elements_per_token_ = 0;
  Index sequence_overhead_ = 0;
};

// The state buffer of each sequence after `completed_steps` timesteps; 0 gives the initial state.
// That is the tape's checkpoint if there is one, and otherwise one of two alternating scratch
// buffers.
template <class T>
struct StateBuffers {
  T* data;
  Index stride;
  Index first_sorted_index;
  Tape<T> tape = {};

  T* at(Index completed_steps, Index sorted_index, Index batch_index, Index token_offset) const {
    if (tape && tape.get_step_in_segment(completed_steps) == 0)
      return tape.get_segment(batch_index, token_offset, completed_steps);
    return data + (2 * (sorted_index - first_sorted_index) + (completed_steps & 1)) * stride;
  }
  T* get_previous(Index sorted_index, const Token& token) const {
    return at(token.step, sorted_index, token.batch_index, token.token_offset);
  }
  T* get_next(Index sorted_index, const Token& token) const {
    return at(token.step + 1, sorted_index, token.batch_index, token.token_offset);
  }
};

}  // namespace fastlstm
