// A mutex that is unlocked in a forked child, even if a thread of the parent held it.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace fastlstm {

class ForkSafeMutex {
 public:
  ForkSafeMutex();

  // try_lock and lock throw std::runtime_error if this thread already holds the mutex.
  bool try_lock();
  void lock();
  void unlock();

 private:
  std::atomic<std::uint64_t> holder_generation_{0};
  std::atomic<std::thread::id> holder_{};
};

}  // namespace fastlstm
