// The implementation of Layer: the programs of its sublayers, and the shapes derived from them.
#pragma once

#include <array>

#include "cells/builder.h"
#include "dispatch/dispatch.h"
#include "gemm/precision.h"

namespace fastlstm {

// The programs of all sublayers in one mode. All modes have the same matmuls, so they share packed
// weights. Both directions have the same buffer layout.
struct ProgramSet {
  std::vector<Program> by_sublayer;
  Index max_state_buffer_size = 0;
  Index max_gate_scratch_size = 0;

  const Program& operator[](Index sublayer) const { return by_sublayer[sublayer]; }
};

// Independent of the floating-point type, except for the buffer sizes.
struct LayerDescription {
  LayerDescription(const Config& config, const IsaKernels& kernels, Index lanes,
                   Index element_bytes);

  Config config;
  const IsaKernels& isa_kernels;
  Index directions;
  Index sublayers;
  Index h_size;
  std::array<ProgramSet, 3> by_mode;
  // For calls below kMinTokensToQuantize; empty if the precision is kFull.
  std::array<ProgramSet, 3> short_by_mode;
  std::vector<ParameterShape> parameters;
  Index parameter_count = 0;  // the total number of elements
  // parameter_indices[sublayer][kind] is an index into `parameters`.
  std::vector<std::array<Index, kParameterKindCount>> parameter_indices;

  const ProgramSet& programs(ProgramMode mode, Index token_count = kMinTokensToQuantize) const {
    const bool is_short_call =
        token_count < kMinTokensToQuantize && config.precision != Precision::kFull;
    return (is_short_call ? short_by_mode : by_mode)[int(mode)];
  }
  bool is_reverse(Index direction) const { return config.reverse || direction == 1; }
};

template <class T>
struct Layer<T>::Impl : LayerDescription {
  using LayerDescription::LayerDescription;

  const KernelTable<T>& kernels = isa_kernels.template get_kernels<T>();

  // Returns the GEMM kernels for float weights of shape (k, n).
  const GemmKernels<T>& select_gemm(Index k, Index n) const {
    if constexpr (std::is_same_v<T, float>) {
      const bool is_bounded_int8 =
          config.precision == Precision::kInt8 && isa_kernels.integer_table.int8_requires_bounds;
      if (config.precision != Precision::kFull && should_quantize(k, n) &&
          (!is_bounded_int8 || should_use_bounded_int8(k, n, kernels.lanes)))
        return *isa_kernels.get_fixed_point_kernels(config.precision).gemm;
    }
    return kernels.gemm;
  }

  // Layer normalization rescales the recurrent product to unit variance, so the recurrence can
  // amplify a forward error exponentially over time. Backward is linear in the gradient: it
  // amplifies its own errors only as much as the gradient, and stays quantized.
  bool can_quantize(Pass pass) const { return pass != Pass::kForward || !config.layer_norm; }
};

}  // namespace fastlstm
