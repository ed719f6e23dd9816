// Dropout and zoneout. A mask is a hash of (seed, sublayer, batch index, salt, time, unit), so the
// backward pass can regenerate it, and it is independent of sorting and of the thread partition.
#pragma once

#include "pointwise/loop.h"

namespace fastlstm::FASTLSTM_ISA {

// Each lane is true with probability settings().rate.
template <class LoopType, class T = typename LoopType::Real>
Mask<Vec<T>> sample_mask(const LoopType& loop) {
  using HashVec = Vec<std::uint32_t, kLanes<T>>;
  const Salt salt = loop.settings().salt;
  // Recurrent dropout uses the same mask for all timesteps.
  const Index time = salt == kRecurrentDropoutSalt ? 0 : loop.arguments.time_indices[loop.token];
  const auto key = mix_key(mix_key(loop.arguments.random_keys[loop.token], salt), time);
  HashVec hash =
      (make_lane_indices<HashVec>() + std::uint32_t(loop.vector_index * kLanes<T>)) * 0x9e3779b9u;
  // The MurmurHash3 finalizer, with one 32-bit half of the key added before each multiplication.
  hash += std::uint32_t(key);
  hash = (hash ^ hash >> 16) * 0x85ebca6bu + std::uint32_t(key >> 32);
  hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
  const auto samples = Vec<std::int32_t, kLanes<T>>((hash ^ hash >> 16) >> 8);
  const auto is_dropped = samples < std::int32_t(loop.settings().rate * (1 << 24));
  return __builtin_convertvector(is_dropped, Mask<Vec<T>>);
}

template <class Operand = BufferView>
struct Dropout {
  Operand source, result;

  static auto compute_scaled_mask(const auto& loop) {
    using T = typename Operand::Real;
    const double keep_probability = 1 - loop.settings().rate;
    return sample_mask(loop) ? Vec<T>{}
                             : splat<Vec<T>>(keep_probability > 0 ? T(1 / keep_probability) : 0);
  }

  static void forward(auto& loop) {
    loop.for_each_vector([&](const Dropout& operands) {
      operands.result.store(compute_scaled_mask(loop) * operands.source.load());
    });
  }

  static void recompute(auto& loop) { forward(loop); }

  static void backward(auto& loop) {
    loop.for_each_vector([&](const Dropout& operands) {
      operands.source.add_gradient(compute_scaled_mask(loop) * operands.result.consume_gradient());
    });
  }
};

// Each unit retains its previous value with probability `rate`. If IsRandom is false, the result is
// the expected value.
template <class Operand, bool IsRandom>
struct BasicZoneout {
  Operand previous, updated, result;

  static auto compute_retention(const auto& loop) {
    using T = typename Operand::Real;
    if constexpr (!IsRandom) return splat<Vec<T>>(T(loop.settings().rate));
    return sample_mask(loop) ? splat<Vec<T>>(1) : Vec<T>{};
  }

  static void forward(auto& loop) {
    loop.for_each_vector([&](const BasicZoneout& operands) {
      const auto retention = compute_retention(loop);
      operands.result.store(
          fma(retention, operands.previous.load(), (1 - retention) * operands.updated.load()));
    });
  }

  static void recompute(auto& loop) { forward(loop); }

  static void backward(auto& loop) {
    loop.for_each_vector([&](const BasicZoneout& operands) {
      const auto retention = compute_retention(loop);
      const auto d_result = operands.result.consume_gradient();
      operands.previous.add_gradient(retention * d_result);
      operands.updated.add_gradient((1 - retention) * d_result);
    });
  }
};

template <class Operand>
using Zoneout = BasicZoneout<Operand, true>;
template <class Operand>
using ExpectedZoneout = BasicZoneout<Operand, false>;

}  // namespace fastlstm::FASTLSTM_ISA
