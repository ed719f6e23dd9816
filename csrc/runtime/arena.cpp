#include "runtime/arena.h"

namespace fastlstm {

void Arena::advance_buffer(Index bytes) {
  constexpr Index kMinBufferBytes = kSuballocate ? 16 << 10 : kCacheLineBytes;
  std::size_t index = mark_.buffer_count;
  while (index < buffers_.size() && buffers_[index].bytes < bytes) ++index;
  if (index == buffers_.size()) {
    index = mark_.buffer_count;
    release_buffers(index);
    if (buffers_.capacity() == index) buffers_.reserve(2 * index + 8);
    bytes = max_index(bytes, kMinBufferBytes);
    char* const memory = allocator_ ? allocator_->allocate(bytes) : allocate_pages(bytes);
    if (!memory) throw std::bad_alloc();
    buffers_.push_back({memory, bytes});
  }
  const Buffer& buffer = buffers_[index];
  mark_ = {.buffer_count = index + 1, .next = buffer.memory, .end = buffer.memory + buffer.bytes};
}

Index Arena::capacity() const {
  Index bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.bytes;
  return bytes;
}

void Arena::reserve(Index bytes) {
  if (!kSuballocate) return;
  shrink(0);
  advance_buffer(round_up(bytes, kCacheLineBytes));
  rewind();
}

void Arena::shrink(Index retained_bytes) {
  rewind();
  std::size_t retained_count = 0;
  while (retained_count < buffers_.size() &&
         (retained_bytes -= buffers_[retained_count].bytes) >= 0)
    ++retained_count;
  release_buffers(kSuballocate ? retained_count : 0);
}

void Arena::release_buffers(std::size_t first_index) {
  for (; buffers_.size() > first_index; buffers_.pop_back()) {
    const auto [memory, bytes] = buffers_.back();
    if (allocator_) {
      allocator_->release(memory, bytes);
    } else {
      free_pages(memory, bytes);
    }
  }
}

}  // namespace fastlstm
