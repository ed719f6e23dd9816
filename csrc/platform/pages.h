// Page allocation from the operating system.
#pragma once

#include "range.h"

namespace fastlstm {

// AddressSanitizer detects an overrun only if each array is a separate allocation.
#ifdef FASTLSTM_SANITIZE
constexpr bool kSuballocate = false;
#else
constexpr bool kSuballocate = true;
#endif

// Returns cache-line-aligned memory, or null on failure. `bytes` must be a multiple of
// kCacheLineBytes.
char* allocate_pages(Index bytes);
void free_pages(char* memory, Index bytes);
// Requests huge pages for a large external allocation, to avoid one page fault per small page.
void advise_huge_pages(void* memory, Index bytes);

}  // namespace fastlstm
