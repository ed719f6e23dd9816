// A bump allocator for scratch memory.
#pragma once

#include <initializer_list>
#include <new>
#include <utility>
#include <vector>

#include "fastlstm/engine.h"
#include "platform/pages.h"

namespace fastlstm {

// Returns the product of `factors`. Throws std::bad_alloc if it is negative or exceeds 2^56.
inline Index multiply_sizes(std::initializer_list<Index> factors) {
  constexpr Index kMaxSize = Index(1) << 56;
  Index product = 1;
  for (const Index factor : factors) {
    if (__builtin_mul_overflow(product, factor, &product)) throw std::bad_alloc();
  }
  if (product < 0 || product > kMaxSize) throw std::bad_alloc();
  return product;
}

// Allocates uninitialized, cache-line-aligned arrays, which are valid until the arena is rewound.
class Arena {
 public:
  // If `allocator` is null, buffers come from allocate_pages.
  explicit Arena(Allocator* allocator) : allocator_(allocator) {}
  Arena(const Arena&) = delete;
  ~Arena() { release_buffers(0); }

  Allocator* allocator() const { return allocator_; }

  // Allocates an array whose length is the product of `sizes`.
  template <class T, class... Sizes>
  T* allocate(Sizes... sizes) {
    const Index bytes =
        round_up(multiply_sizes({Index(sizeof(T)), Index(sizes)...}), kCacheLineBytes);
    if (bytes >= mark_.end - mark_.next || !kSuballocate) advance_buffer(bytes);
    return reinterpret_cast<T*>(std::exchange(mark_.next, mark_.next + bytes));
  }

  // An allocation position, for `rewind`.
  struct Mark {
    std::size_t buffer_count;
    char* next;
    char* end;
  };
  Mark mark() const { return mark_; }

  // Retains the buffers, so that repeating the same or smaller requests allocates nothing.
  void rewind(Mark position = {}) { mark_ = position; }
  Index capacity() const;
  // Rewinds, and replaces all buffers with a single one of at least `bytes`.
  void reserve(Index bytes);
  // Rewinds, and frees all buffers except the leading ones whose total fits in `retained_bytes`.
  void shrink(Index retained_bytes);

 private:
  struct Buffer {
    char* memory;
    Index bytes;
  };

  void advance_buffer(Index bytes);
  void release_buffers(std::size_t first_index);

  Allocator* allocator_;
  std::vector<Buffer> buffers_;
  Mark mark_ = {};
};

}  // namespace fastlstm
