// Chooses the thread count of a call, and the pool: ours, or OpenMP's if PyTorch uses that one.
#pragma once

#include <atomic>

#include "fastlstm/engine.h"
#include "platform/cores.h"
#include "threads/contention.h"

namespace fastlstm {

// Thread-safe.
class DefaultExecutor : public Executor {
 public:
  // `core_quota` limits the thread count, including a requested one.
  explicit DefaultExecutor(int core_quota = read_core_quota());

  // 0 restores the default: OpenMP's thread limit, and at most one thread per physical core.
  void set_requested_threads(int thread_count);
  // Replaces the quota that the constructor received, for tests.
  void set_core_quota(int cores) { core_quota_ = cores; }
  // Runs tasks on OpenMP's pool, because two spinning pools are slower than either one alone.
  void use_openmp_threads() { use_openmp_ = true; }
  bool runs_on_openmp() const;

  Offer make_offer(CoreCounts cores) const;
  // Reads this thread's affinity mask, and returns the offer for it.
  Offer refresh_offer();
  // Like refresh_offer, but caches the affinity mask for 2 ms to avoid a system call.
  Offer offer() override;
  void reserve(int count) override;
  void run(int count, Task task, void* data) override;

 private:
  std::atomic<int> core_quota_;
  std::atomic<int> requested_threads_{0};
  // OpenMP's thread limit when set_requested_threads was called. A lower current limit was set
  // later, for example by threadpoolctl, and takes precedence.
  std::atomic<int> limit_at_request_{0};
  std::atomic<bool> use_openmp_{false};
  std::atomic<CoreCounts> cached_cores_;
  std::atomic<Clock::time_point> cache_expiry_{};
};

}  // namespace fastlstm
