#include "threads/interrupt_check.h"

#include "platform/float_mode.h"

namespace fastlstm {

bool InterruptCheck::poll_callback(std::uint64_t caller_float_mode) {
  work_since_poll_ = 0;
  if (!check) return false;
  const auto now = Clock::now();
  if (now < next_poll_time_) return false;
  const bool is_first_poll = next_poll_time_ == Clock::time_point{};
  next_poll_time_ = now + std::chrono::milliseconds(100);
  if (is_first_poll) return false;
  const ScopedFloatMode caller_mode(caller_float_mode);
  return check(data);
}

}  // namespace fastlstm
