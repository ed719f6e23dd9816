// CPU features and cache sizes. They are the only global state that the engine reads.
#pragma once

#include "range.h"

namespace fastlstm {

// Estimates for the planner's cost model.
struct CoreSpeed {
  double cycles_per_nanosecond = 4;
  double l3_bytes_per_cycle = 20;
};

struct CpuInfo {
  bool avx2 = false;  // with FMA
  bool avx_vnni = false;
  bool avx512 = false;  // F, DQ, BW and VL
  bool avx512_vnni = false;
  bool sdot = false;  // Arm's int8 dot product instruction
  // True if the core has four full-width vector units, of which only two multiply (Zen 5 and
  // later).
  bool has_extra_vector_adders = false;
  Index l2_bytes = 512 << 10;
  CoreSpeed speed;
};

const CpuInfo& get_cpu_info();

// Hints to the core that this thread is in a spin-wait loop.
inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  // `yield` is a no-op on most cores, so a spin count would not approximate elapsed time.
  __asm__ volatile("isb");
#endif
}

}  // namespace fastlstm
