// The floating-point mode of the kernels: round to nearest, no traps, denormals flushed to zero.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fastlstm {

#if defined(__x86_64__)
// MXCSR: flush-to-zero (bit 15), all exceptions masked (7 to 12), denormals-are-zero (6).
constexpr std::uint64_t kKernelFloatMode = 0x9fc0;
inline std::uint64_t get_float_mode() { return _mm_getcsr(); }
inline void set_float_mode(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
// FPCR: flush-to-zero (bit 24).
constexpr std::uint64_t kKernelFloatMode = 1 << 24;
inline std::uint64_t get_float_mode() {
  std::uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void set_float_mode(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kKernelFloatMode = 0;
inline std::uint64_t get_float_mode() { return 0; }
inline void set_float_mode(std::uint64_t) {}
#endif

// Sets this thread's floating-point mode, and restores the previous mode on destruction.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(std::uint64_t mode) : previous_(get_float_mode()) {
    set_float_mode(mode);
  }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { set_float_mode(previous_); }

 private:
  std::uint64_t previous_;
};

}  // namespace fastlstm
