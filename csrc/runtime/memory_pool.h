// A caching allocator. On long sequences, the page faults of new memory cost as much as the
// arithmetic.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <vector>

#include "fastlstm/engine.h"

namespace fastlstm {

// Allocates scratch memory, packed weights, tapes and large results. Thread-safe.
class MemoryPool : public Allocator {
 public:
  char* allocate(Index& bytes) override;
  void release(char* memory, Index bytes) noexcept override;

  void free_idle_memory();
  // Increments the call count, and frees the buffers that have been idle for kMaxIdleCalls calls.
  void record_call();

  // For the fork handlers, which hold it during fork() so that the child does not inherit it from
  // another thread.
  std::mutex& mutex() { return mutex_; }

 private:
  struct Buffer {
    char* memory;  // null if only the size of a freed large buffer is recorded
    Index bytes;
    std::uint64_t release_call;  // call_count_ at the time of release
  };

  template <class Predicate>
  void free_if(Predicate should_free);
  Buffer acquire_idle_buffer(Index bytes);

  std::mutex mutex_;
  std::vector<Buffer> idle_buffers_;      // oldest first
  std::vector<char*> first_use_buffers_;  // large buffers that are freed on release
  std::atomic<std::uint64_t> call_count_{0};
  std::atomic<std::uint64_t> next_expiry_call_{UINT64_MAX};
};

}  // namespace fastlstm
