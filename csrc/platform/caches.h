// The cache sizes that the kernels and buffer layouts assume.
#pragma once

#include <cstddef>

namespace fastlstm {

// FASTLSTM_APPLE_CACHES selects Apple's sizes on any CPU, for tests.
#if (defined(__APPLE__) && defined(__aarch64__)) || defined(FASTLSTM_APPLE_CACHES)
constexpr std::ptrdiff_t kCacheLineBytes = 128;
constexpr std::ptrdiff_t kL1Bytes = 128 << 10;  // of a performance core
#else
constexpr std::ptrdiff_t kCacheLineBytes = 64;
constexpr std::ptrdiff_t kL1Bytes = 32 << 10;  // a lower bound
#endif

}  // namespace fastlstm
