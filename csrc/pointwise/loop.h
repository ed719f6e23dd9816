// Runs a pointwise operation, one SIMD vector of hidden units at a time.
//
// An operation is a struct template with one member per operand, and the static functions
// forward(loop), backward(loop) and optionally recompute(loop); see PointwiseKernels. Its operands
// are BufferViews while the program is built, and VectorViews while it runs.
#pragma once

#include "pointwise/operation.h"
#include "simd/exponential.h"

namespace fastlstm::FASTLSTM_ISA {

// One operand at one vector of hidden units. Padding lanes have unspecified values: they are never
// combined with valid lanes, and no GEMM reads them.
template <class T>
struct VectorView {
  using Real = T;

  T* values;
  T* gradients;
  Index gate_stride;
  Index stored_lanes;
  bool is_present;
  bool is_scratch;

  explicit operator bool() const { return is_present; }

  Vec<T> load(int gate = 0) const { return FASTLSTM_ISA::load(values + gate * gate_stride); }
  void store(Vec<T> v, int gate = 0) const {
    store_up_to(values + gate * gate_stride, v, stored_lanes);
  }

  void copy(const VectorView& source, int gate_count) const {
    FASTLSTM_UNROLL
    for (int gate = 0; gate < gate_count; ++gate) store(source.load(gate), gate);
  }

  Vec<T> gradient(int gate = 0) const { return FASTLSTM_ISA::load(gradients + gate * gate_stride); }

  // Returns the gradient and clears it, so that the gradient buffers need no separate zeroing pass.
  Vec<T> consume_gradient(int gate = 0) const {
    const Vec<T> result = gradient(gate);
    if (!is_scratch) store_up_to(gradients + gate * gate_stride, Vec<T>{}, stored_lanes);
    return result;
  }

  void add_gradient(Vec<T> v, int gate = 0) const {
    store_up_to(gradients + gate * gate_stride, is_scratch ? v : gradient(gate) + v, stored_lanes);
  }
};

template <template <class> class Op, class T, bool ReverseTokenOrder = false>
class PointwiseLoop {
 public:
  using Real = T;
  using V = Vec<T>;
  static constexpr int kOperandCount = sizeof(Op<BufferView>) / sizeof(BufferView);

  const Operation& operation;
  const PointwiseArguments<T>& arguments;
  Range units;
  Index token = 0;
  Index vector_index = 0;         // within the token
  Index valid_lanes = kLanes<T>;  // the number of hidden units in the current vector

  // Copies the views and pointers into members, so that the compiler knows that no store aliases
  // them.
  FASTLSTM_INLINE PointwiseLoop(const Operation& op, const PointwiseArguments<T>& step_arguments)
      : operation(op), arguments(step_arguments), units(step_arguments.units) {
    FASTLSTM_UNROLL
    for (int i = 0; i < kOperandCount; ++i) {
      buffer_views_[i] = op.operands[i];
      values_[i] = arguments.values[buffer_views_[i].buffer_kind];
      gradients_[i] = arguments.gradients[buffer_views_[i].buffer_kind];
    }
  }

  const OperationSettings& settings() const { return operation.settings; }
  Op<BufferView> buffer_views() const {
    return buffer_views(std::make_integer_sequence<int, kOperandCount>{});
  }
  Op<VectorView<T>> vector_views() const {
    return vector_views(std::make_integer_sequence<int, kOperandCount>{});
  }

  // Selects all hidden units. The operands must be single-gate views, which simplifies addressing.
  void select_all_units() {
    units = {0, buffer_views_[0].width};
    FASTLSTM_UNROLL
    for (int i = 0; i < kOperandCount; ++i)
      buffer_views_[i].stride = kLanes<T>, buffer_views_[i].first_gate = 0;
  }

  FASTLSTM_INLINE void seek_token(Index token_index) {
    token = token_index;
    FASTLSTM_UNROLL
    for (int i = 0; i < kOperandCount; ++i)
      value_pointers_[i] = values_[i][token], gradient_pointers_[i] = gradients_[i][token];
  }

  V zero_padding_lanes(V v) const {
    if (valid_lanes == kLanes<T>) return v;
    return make_lane_indices<Mask<V>>() < Element<Mask<V>>(valid_lanes) ? v : V{};
  }

  // Calls body(operands) for the full vectors of all tokens, and then for their partial last
  // vectors.
  template <class Body>
  FASTLSTM_INLINE void for_each_vector(Range tokens, Body body) {
    const auto first_vector = Index(std::size_t(units.begin) / kLanes<T>);
    const auto end = std::size_t(units.end);
    const auto full_vector_end = Index(end / kLanes<T>);
    valid_lanes = kLanes<T>;
    constexpr Index kTokenStep = ReverseTokenOrder ? -1 : 1;
    const Index start = ReverseTokenOrder ? tokens.end - 1 : tokens.begin;
    const Index stop = start + kTokenStep * size(tokens);
    for (Index t = first_vector < full_vector_end ? start : stop; t != stop; t += kTokenStep) {
      seek_token(t);
      FASTLSTM_NO_UNROLL
      for (vector_index = first_vector; vector_index < full_vector_end; ++vector_index)
        body(vector_views());
    }
    valid_lanes = Index(end % kLanes<T>);
    vector_index = full_vector_end;
    for (Index t = valid_lanes > 0 ? start : stop; t != stop; t += kTokenStep) {
      seek_token(t);
      body(vector_views());
    }
  }

  template <class Body>
  FASTLSTM_INLINE void for_each_vector(Body body) {
    for_each_vector(arguments.tokens, body);
  }

 private:
  FASTLSTM_INLINE VectorView<T> make_vector_view(int operand) const {
    const BufferView& view = buffer_views_[operand];
    const Index offset = view.offset + vector_index * view.stride + view.first_gate * valid_lanes;
    // A single-gate operand is stored as a full vector, because a masked store prevents
    // store-to-load forwarding.
    return {.values = value_pointers_[operand] + offset,
            .gradients = gradient_pointers_[operand] + offset,
            .gate_stride = valid_lanes,
            .stored_lanes = view.stride == kLanes<T> ? kLanes<T> : valid_lanes,
            .is_present = view.gate_count > 0,
            .is_scratch = view.buffer_kind >= kGateScratch};
  }

  template <int... Operand>
  FASTLSTM_INLINE Op<VectorView<T>> vector_views(std::integer_sequence<int, Operand...>) const {
    return {make_vector_view(Operand)...};
  }
  template <int... Operand>
  FASTLSTM_INLINE Op<BufferView> buffer_views(std::integer_sequence<int, Operand...>) const {
    return {buffer_views_[Operand]...};
  }

  T* value_pointers_[kOperandCount] = {};  // of the current token
  T* gradient_pointers_[kOperandCount] = {};
  BufferView buffer_views_[kOperandCount];
  T* const* values_[kOperandCount];
  T* const* gradients_[kOperandCount];
};

template <template <class> class Op, class T>
__attribute__((flatten)) void run_forward(const Operation& operation,
                                          const PointwiseArguments<T>& arguments) {
  PointwiseLoop<Op, T> loop(operation, arguments);
  Op<VectorView<T>>::forward(loop);
}

template <template <class> class Op, class T>
__attribute__((flatten)) void run_backward(const Operation& operation,
                                           const PointwiseArguments<T>& arguments) {
  PointwiseLoop<Op, T> loop(operation, arguments);
  Op<VectorView<T>>::backward(loop);
}

template <template <class> class Op, class T>
__attribute__((flatten)) void run_recompute(const Operation& operation,
                                            const PointwiseArguments<T>& arguments) {
  PointwiseLoop<Op, T, /*ReverseTokenOrder=*/true> loop(operation, arguments);
  Op<VectorView<T>>::recompute(loop);
}

template <template <class> class Op, class T>
constexpr PointwiseKernels<T> make_pointwise_kernels() {
  PointwiseKernels<T> kernels{run_forward<Op, T>, run_backward<Op, T>, nullptr};
  if constexpr (requires(PointwiseLoop<Op, T, true>& loop) {
                  Op<VectorView<T>>::recompute(loop);
                }) {
    kernels.recompute = run_recompute<Op, T>;
  }
  return kernels;
}

// Creates the Operation that runs Op on `operands`, with the kernels of the current ISA.
template <template <class> class Op>
Operation make_operation(const Op<BufferView>& operands, const OperationSettings& settings = {}) {
  Operation result{.float32 = make_pointwise_kernels<Op, float>(),
                   .float64 = make_pointwise_kernels<Op, double>(),
                   .operands = {},
                   .settings = settings};
  static_assert(sizeof(operands) <= sizeof(result.operands));
  __builtin_memcpy(static_cast<void*>(result.operands), &operands, sizeof(operands));
  return result;
}

}  // namespace fastlstm::FASTLSTM_ISA
