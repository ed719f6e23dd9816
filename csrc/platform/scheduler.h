// Thread CPU time and semaphores.
#pragma once

#include <chrono>

#ifdef __linux__
#include <semaphore.h>
#endif

namespace fastlstm {

// Returns the CPU time that this thread has consumed.
std::chrono::nanoseconds get_thread_cpu_time();
// Windows counts CPU time in scheduler ticks of 1/64 s.
#ifdef _WIN32
constexpr std::chrono::microseconds kCpuTimeResolution{15'625};
#else
constexpr std::chrono::microseconds kCpuTimeResolution{0};
#endif

// Wraps the native semaphore, because `post` must be lock-free and GCC 10 has no
// std::counting_semaphore.
class Semaphore {
 public:
  Semaphore();
  Semaphore(const Semaphore&) = delete;
  ~Semaphore();

  void post();
  void wait();

 private:
#if defined(__APPLE__)
  unsigned handle_;  // a Mach port
#elif defined(_WIN32)
  void* handle_;
#else
  sem_t handle_;
#endif
};

}  // namespace fastlstm
