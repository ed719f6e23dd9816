// The implementation shared by Linux and macOS.
#include <pthread.h>
#include <sys/mman.h>
#include <time.h>

#include "platform/os.h"
#include "platform/process.h"
#include "platform/scheduler.h"

namespace fastlstm {

char* os::map_pages(Index bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  advise_huge_pages(static_cast<char*>(memory), bytes);
  return static_cast<char*>(memory);
}

void os::advise_huge_pages([[maybe_unused]] char* memory, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
}

void os::unmap_pages(char* memory, Index bytes) { munmap(memory, bytes); }

void register_fork_handlers(const ForkHandlers& handlers) {
  pthread_atfork(handlers.before, handlers.in_parent, handlers.in_child);
}

ThreadHandle get_current_thread_handle() { return pthread_self(); }

std::chrono::nanoseconds get_thread_cpu_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace fastlstm
