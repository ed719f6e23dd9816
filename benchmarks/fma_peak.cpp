// Measures one core's peak float32 FMA throughput. machine.py compiles it for one ISA.
#include <chrono>

using FloatVec = float __attribute__((vector_size(VECTOR_BYTES)));

// Runs independent FMAs on registers for about `seconds`, and returns the FLOP count.
extern "C" double run_fma_loop(double seconds) {
  // Enough independent accumulators for two FMA units with a latency of up to 6 cycles.
  constexpr int kAccumulatorCount = 12;
  constexpr int kIterations = 20'000;
  volatile float opaque = 0.5f;
  const FloatVec half = FloatVec{} + opaque;
  FloatVec accumulators[kAccumulatorCount];
  for (int i = 0; i < kAccumulatorCount; ++i) accumulators[i] = half + float(i);

  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  double flop_count = 0;
  for (; std::chrono::steady_clock::now() < deadline;
       flop_count += 2.0 * kIterations * kAccumulatorCount * (VECTOR_BYTES / 4)) {
    for (int iteration = 0; iteration < kIterations; ++iteration) {
#pragma GCC unroll 12
      for (FloatVec& accumulator : accumulators) accumulator = accumulator * half + half;
    }
  }
  for (const FloatVec& accumulator : accumulators) opaque = accumulator[0];
  return flop_count;
}
