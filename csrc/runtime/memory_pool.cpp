#include "runtime/memory_pool.h"

#include <algorithm>
#include <new>
#include <utility>

#include "platform/pages.h"

namespace fastlstm {
namespace {

// A larger buffer is cached only from the second request of its size. So a training loop reuses its
// tape, and a single large call returns all its memory to the system.
constexpr Index kLargeBufferBytes = 32 << 20;
constexpr Index kMaxLargeBuffers = 6;
constexpr Index kMaxSmallBufferBytes = 128 << 20;
// A buffer that has been idle for this many calls is freed.
constexpr std::uint64_t kMaxIdleCalls = 256;

// There are four size classes per power of two, so that similar shapes share buffers.
Index round_up_to_size_class(Index bytes) {
  Index granularity = kSuballocate ? 1024 : kCacheLineBytes;
  while (kSuballocate && granularity * 8 < bytes) granularity *= 2;
  return round_up(max_index(bytes, 1), granularity);
}

}  // namespace

template <class Predicate>
void MemoryPool::free_if(Predicate should_free) {
  const auto try_free = [&](const Buffer& buffer) {
    if (!should_free(buffer)) return false;
    if (buffer.memory) free_pages(buffer.memory, buffer.bytes);
    return true;
  };
  idle_buffers_.erase(std::remove_if(idle_buffers_.begin(), idle_buffers_.end(), try_free),
                      idle_buffers_.end());
  next_expiry_call_ =
      idle_buffers_.empty() ? UINT64_MAX : idle_buffers_.front().release_call + kMaxIdleCalls;
}

// Removes and returns the smallest idle buffer with a size in [bytes, 2 * bytes). The result has
// zero bytes if there is none.
MemoryPool::Buffer MemoryPool::acquire_idle_buffer(Index bytes) {
  const std::lock_guard lock(mutex_);
  auto best_fit = idle_buffers_.end();
  for (auto buffer = idle_buffers_.begin(); buffer != idle_buffers_.end(); ++buffer) {
    const bool fits = bytes <= buffer->bytes && buffer->bytes < 2 * bytes;
    if (fits && (best_fit == idle_buffers_.end() || buffer->bytes <= best_fit->bytes))
      best_fit = buffer;
  }
  if (best_fit == idle_buffers_.end()) {
    // Free the slightly smaller buffers, because the new one can serve their requests.
    free_if([&](const Buffer& candidate) {
      return candidate.memory && candidate.bytes < bytes && bytes < 2 * candidate.bytes;
    });
    return {};
  }
  const Buffer result = *best_fit;
  idle_buffers_.erase(best_fit);
  return result;
}

char* MemoryPool::allocate(Index& bytes) {
  bytes = round_up_to_size_class(bytes);
  const Buffer idle_buffer = acquire_idle_buffer(bytes);
  if (idle_buffer.memory) {
    bytes = idle_buffer.bytes;
    return idle_buffer.memory;
  }
  char* memory = allocate_pages(bytes);
  if (!memory) {
    free_idle_memory();
    memory = allocate_pages(bytes);
  }
  if (!memory) throw std::bad_alloc();
  if (bytes > kLargeBufferBytes && idle_buffer.bytes == 0 && kSuballocate) {
    const std::lock_guard lock(mutex_);
    first_use_buffers_.push_back(memory);
  }
  return memory;
}

void MemoryPool::release(char* memory, Index bytes) noexcept {
  if (!kSuballocate) return free_pages(memory, bytes);
  const std::lock_guard lock(mutex_);
  if (std::erase(first_use_buffers_, memory) > 0) free_pages(std::exchange(memory, nullptr), bytes);
  try {
    idle_buffers_.push_back({memory, bytes, call_count_});
  } catch (const std::bad_alloc&) {
    if (memory) free_pages(memory, bytes);
  }
  Index small_bytes = 0;
  Index large_buffer_count = 0;
  for (const Buffer& buffer : idle_buffers_) {
    large_buffer_count += buffer.bytes > kLargeBufferBytes;
    if (buffer.bytes <= kLargeBufferBytes) small_bytes += buffer.bytes;
  }
  free_if([&](const Buffer& buffer) {
    if (buffer.bytes > kLargeBufferBytes) return large_buffer_count-- > kMaxLargeBuffers;
    return std::exchange(small_bytes, small_bytes - buffer.bytes) > kMaxSmallBufferBytes;
  });
}

void MemoryPool::free_idle_memory() {
  const std::lock_guard lock(mutex_);
  free_if([](const Buffer&) { return true; });
}

void MemoryPool::record_call() {
  const std::uint64_t current_call = call_count_.fetch_add(1, std::memory_order_relaxed);
  if (current_call < next_expiry_call_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  free_if(
      [&](const Buffer& buffer) { return buffer.release_call + kMaxIdleCalls <= current_call; });
}

}  // namespace fastlstm
