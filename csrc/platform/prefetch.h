// Software prefetches, which overlap the latencies of cache misses and cross-core transfers.
#pragma once

#include "range.h"

namespace fastlstm {

template <class T>
void prefetch_for_read(const T* row, Range elements) {
  for (Index i = elements.begin; i < elements.end; i += kCacheLineBytes / sizeof(T))
    __builtin_prefetch(row + i, 0, 2);
}

template <class T>
void prefetch_for_write(T* row, Range elements) {
  for (Index i = elements.begin; i < elements.end; i += kCacheLineBytes / sizeof(T)) {
#if defined(__x86_64__)
    // __builtin_prefetch would request the line in the shared state. Older CPUs treat prefetchw as
    // a no-op.
    __asm__("prefetchw %0" : : "m"(row[i]));
#else
    __builtin_prefetch(row + i, 1);
#endif
  }
}

}  // namespace fastlstm
