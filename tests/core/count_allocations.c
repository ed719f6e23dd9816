/* Counts the allocations of all threads and libraries in a process. Load it with LD_PRELOAD. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

_Atomic long allocation_count;

void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void* __libc_memalign(size_t, size_t);

static void* count_allocation(void* memory) {
  ++allocation_count;
  return memory;
}

void* malloc(size_t size) { return count_allocation(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) { return count_allocation(__libc_calloc(count, size)); }
void* realloc(void* memory, size_t size) { return count_allocation(__libc_realloc(memory, size)); }
void* aligned_alloc(size_t alignment, size_t size) {
  return count_allocation(__libc_memalign(alignment, size));
}
void* mmap(void* address, size_t size, int protection, int flags, int fd, off_t offset) {
  return count_allocation((void*)syscall(SYS_mmap, address, size, protection, flags, fd, offset));
}
