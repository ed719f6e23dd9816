// Index arithmetic and half-open ranges.
#pragma once

#include <cstddef>

#include "platform/caches.h"

namespace fastlstm {

using Index = std::ptrdiff_t;

struct Range {
  Index begin;
  Index end;
};

// These are static so that the linker cannot select a copy that was compiled for a newer ISA.
static constexpr Index min_index(Index a, Index b) { return a < b ? a : b; }
static constexpr Index max_index(Index a, Index b) { return a < b ? b : a; }
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
static constexpr Index size(Range range) { return range.end - range.begin; }

// Returns part `part_index` of `range`, split into `part_count` parts whose sizes differ by at most
// 1.
static constexpr Range partition_range(Range range, Index part_index, Index part_count) {
  if (part_count == 1) return range;
  return {range.begin + size(range) * part_index / part_count,
          range.begin + size(range) * (part_index + 1) / part_count};
}

}  // namespace fastlstm
