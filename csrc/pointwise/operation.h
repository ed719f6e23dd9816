// The operands of pointwise operations. Plain data, shared by all ISAs.
#pragma once

#include <cstdint>

#include "fastlstm/engine.h"
#include "range.h"

namespace fastlstm {

// The buffer that a BufferView refers to. Each token has a state buffer, a gate scratch buffer that
// lives for one time chunk, and in training its saved activations on the tape.
enum BufferKind {
  kInput,          // the layer's input; only GEMMs and InputMask read it
  kPreviousState,  // the state buffer of the previous timestep
  kState,
  kSavedActivations,  // read only by the backward pass; these have no gradients
  // Each view has one reader, and the backward pass overwrites its values with their gradients.
  kGateScratch,
  kParameters,  // biases and other vectors, with the layout of kGateScratch
  kBufferKindCount
};

// A view of `gate_count` gates of `width` hidden units each. The gates are interleaved, so that a
// cell update reads contiguous memory. Unit u of gate g is at
//   offset + u / lanes * stride + (first_gate + g) * valid_lanes + u % lanes
// where valid_lanes is `lanes`, or fewer in the last vector, so that no GEMM computes padding.
struct BufferView {
  BufferKind buffer_kind = kGateScratch;
  Index offset = 0;
  Index stride = 0;
  Index width = 0;
  Index gate_count = 0;  // 0 for an absent operand
  Index first_gate = 0;
};

constexpr int kMaxOperands = 6;
constexpr int kMaxGates = 4;

// Distinguishes the random masks of one sublayer.
enum Salt { kDropoutSalt, kRecurrentDropoutSalt, kZoneoutHSalt, kZoneoutCSalt };

struct OperationSettings {
  Activation activations[kMaxGates] = {{}, {}, {}, {}};  // GCC 12 fails on a plain {}
  double clip = 0;                                       // 0 disables clipping
  double rate = 0;                                       // the probability of dropout or zoneout
  Salt salt = kDropoutSalt;
};

// The tokens and hidden units of one timestep that one thread computes. All arrays are indexed by
// token.
template <class T>
struct PointwiseArguments {
  Range tokens;
  Range units;  // units.begin is a multiple of the lane count
  T* const* values[kBufferKindCount];
  T* const* gradients[kBufferKindCount];
  const std::uint64_t* random_keys;
  const Index* time_indices;
};

struct Operation;

template <class T>
struct PointwiseKernels {
  void (*forward)(const Operation&, const PointwiseArguments<T>&);
  void (*backward)(const Operation&, const PointwiseArguments<T>&);
  // Recomputes the operation's outputs in the state buffer, from state buffers and saved
  // activations. Null if unsupported.
  void (*recompute)(const Operation&, const PointwiseArguments<T>&);
};

struct Operation {
  PointwiseKernels<float> float32;
  PointwiseKernels<double> float64;
  BufferView operands[kMaxOperands];
  OperationSettings settings;
};

// Hashes `value` into `key` with one SplitMix64 step.
static constexpr std::uint64_t mix_key(std::uint64_t key, std::uint64_t value) {
  key += (value + 1) * 0x9e3779b97f4a7c15;
  key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9;
  key = (key ^ key >> 27) * 0x94d049bb133111eb;
  return key ^ key >> 31;
}

}  // namespace fastlstm
