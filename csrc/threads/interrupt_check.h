// Cooperative cancellation of a long call.
#pragma once

#include <cstdint>

#include "threads/contention.h"

namespace fastlstm {

// Polls the user's interrupt callback, at most every 100 ms. Only the calling thread may use it.
class InterruptCheck {
 public:
  bool (*check)(void*) = nullptr;
  void* data = nullptr;

  void begin_call() {
    work_since_poll_ = 0;
    next_poll_time_ = {};
  }
  void disable_for_call() { next_poll_time_ = Clock::time_point::max(); }
  // A clock read costs as much as a small timestep, so a poll is due only every 2^22 multiply-adds.
  bool add_work_and_check_due(Index multiply_adds) {
    return (work_since_poll_ += multiply_adds) > (1 << 22);
  }
  bool poll_callback(std::uint64_t caller_float_mode);

 private:
  Index work_since_poll_ = 0;
  Clock::time_point next_poll_time_;
};

}  // namespace fastlstm
