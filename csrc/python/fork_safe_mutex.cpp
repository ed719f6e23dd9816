#include "python/fork_safe_mutex.h"

#include <chrono>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "platform/process.h"

namespace fastlstm {
namespace {

// Incremented in each forked child. A lock from an earlier generation belongs to a thread of an
// ancestor process, and counts as free.
std::uint64_t fork_generation = 1;

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  static std::once_flag once;
  std::call_once(once, [] { register_fork_handlers({.in_child = [] { ++fork_generation; }}); });
}

// Avoids thread_local variables, whose first use on a thread allocates.
bool ForkSafeMutex::try_lock() {
  std::uint64_t holder_generation = holder_generation_.load(std::memory_order_acquire);
  if (holder_generation == fork_generation && holder_ == std::this_thread::get_id()) {
    throw std::runtime_error(
        "reentrant stream call: a signal handler must not use the stream whose call it "
        "interrupted");
  }
  if (holder_generation == fork_generation ||
      !holder_generation_.compare_exchange_strong(holder_generation, fork_generation,
                                                  std::memory_order_acquire)) {
    return false;
  }
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return true;
}

void ForkSafeMutex::unlock() {
  holder_.store({}, std::memory_order_relaxed);
  holder_generation_.store(0, std::memory_order_release);
}

void ForkSafeMutex::lock() {
  constexpr int kMaxYields = 200;
  for (int attempts = 0; !try_lock(); attempts += attempts < kMaxYields) {
    if (attempts < kMaxYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

}  // namespace fastlstm
