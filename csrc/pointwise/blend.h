// Gated combinations of a previous and an updated value.
#pragma once

#include "pointwise/loop.h"
#include "simd/activation.h"

namespace fastlstm::FASTLSTM_ISA {

// result = clip(retention * previous + gate * updated). An absent `retention` or `gate` is 1.
template <class Operand = BufferView>
struct Blend {
  Operand retention = {}, previous, gate = {}, updated, result;

  static auto load_or_one(const Operand& factor) {
    return factor ? factor.load() : splat<decltype(factor.load())>(1);
  }
  auto compute_unclipped() const {
    return fma(load_or_one(retention), previous.load(), load_or_one(gate) * updated.load());
  }

  static void forward(auto& loop) {
    const typename Operand::Real clip_bound = loop.settings().clip;
    loop.for_each_vector([&](const Blend& operands) {
      operands.result.store(clip(operands.compute_unclipped(), clip_bound).value);
    });
  }

  static void backward(auto& loop) {
    const typename Operand::Real clip_bound = loop.settings().clip;
    loop.for_each_vector([&](const Blend& operands) {
      const auto d_unclipped = operands.result.consume_gradient() *
                               clip(operands.compute_unclipped(), clip_bound).derivative;
      operands.updated.add_gradient(d_unclipped * load_or_one(operands.gate));
      operands.previous.add_gradient(d_unclipped * load_or_one(operands.retention));
      if (operands.retention)
        operands.retention.add_gradient(d_unclipped * operands.previous.load());
      if (operands.gate) operands.gate.add_gradient(d_unclipped * operands.updated.load());
    });
  }
};

// result = clip((1 - gate) * previous + gate * updated)
template <class Operand = BufferView>
struct Interpolate {
  Operand previous, gate, updated, result;

  auto compute_unclipped() const {
    return fma(1 - gate.load(), previous.load(), gate.load() * updated.load());
  }

  static void forward(auto& loop) {
    const typename Operand::Real clip_bound = loop.settings().clip;
    loop.for_each_vector([&](const Interpolate& operands) {
      operands.result.store(clip(operands.compute_unclipped(), clip_bound).value);
    });
  }

  static void backward(auto& loop) {
    const typename Operand::Real clip_bound = loop.settings().clip;
    loop.for_each_vector([&](const Interpolate& operands) {
      const auto d_unclipped = operands.result.consume_gradient() *
                               clip(operands.compute_unclipped(), clip_bound).derivative;
      operands.updated.add_gradient(d_unclipped * operands.gate.load());
      operands.previous.add_gradient(d_unclipped * (1 - operands.gate.load()));
      operands.gate.add_gradient(d_unclipped *
                                 (operands.updated.load() - operands.previous.load()));
    });
  }
};

}  // namespace fastlstm::FASTLSTM_ISA
