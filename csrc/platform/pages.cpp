#include "platform/pages.h"

#include <new>

#include "platform/os.h"

namespace fastlstm {

constexpr Index kHugePageBytes = 2 << 20;

static bool should_map_pages(Index bytes) { return bytes >= kHugePageBytes && kSuballocate; }

char* allocate_pages(Index bytes) {
  if (should_map_pages(bytes)) return os::map_pages(bytes);
  return static_cast<char*>(operator new(bytes, std::align_val_t{kCacheLineBytes}, std::nothrow));
}

void free_pages(char* memory, Index bytes) {
  if (should_map_pages(bytes)) return os::unmap_pages(memory, bytes);
  operator delete(memory, std::align_val_t{kCacheLineBytes});
}

void advise_huge_pages(void* memory, Index bytes) {
  const auto address = reinterpret_cast<Index>(memory);
  const Range pages{round_up(address, kHugePageBytes),
                    (address + bytes) / kHugePageBytes * kHugePageBytes};
  if (size(pages) > 0) os::advise_huge_pages(reinterpret_cast<char*>(pages.begin), size(pages));
}

}  // namespace fastlstm
