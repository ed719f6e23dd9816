// Chooses the ExecutionPlan of a call: a pure function of the shapes and the available resources.
#pragma once

#include "platform/cpu.h"
#include "runtime/execution_plan.h"
#include "threads/contention.h"

namespace fastlstm {

// A larger batch block does not amortize reading the weights any further.
constexpr Index kMaxBatchBlockSize = 48;
constexpr Index kMaxForwardChunkTokens = 4 * kMaxBatchBlockSize;
// The timesteps per tape segment. A larger value saves little memory, and a time chunk must hold
// one segment of each sequence.
constexpr Index kCheckpointInterval = 4;

struct Workload {
  Index batch_size;
  Index max_length;  // of any sequence
  Index token_count;
  Index direction_count = 1;
  Index layer_count = 1;
  Index hidden_size;
  Index stage_count = 1;
  Index gate_scratch_size = 1;
  Index segment_steps = 1;   // of the tape
  Index input_weight_count;  // the mean per sublayer, in elements
  Index recurrent_weight_count;
  Index element_bytes;
  Index lanes;
  bool is_backward;
  Index values_per_element = 1;  // of the packed weights: 2 in int16, and 4 in int8

  bool is_quantized() const { return values_per_element > 1; }
};

struct Resources {
  ThreadCosts costs;
  Index l2_bytes;
  CoreSpeed speed = {};
};

// Returns false if the workload is so small that even querying the core count would be measurable.
bool may_use_threads(const Workload& workload);

// Returns the number of shards that accumulate separate copies of the weight gradients.
Index count_backward_shards(Index batch_size, Index token_count, Index direction_count,
                            Index weight_bytes);

// In the backward pass, shard_count, batch_block_size and chunk_tokens depend only on `workload`,
// because they determine the summation order of the weight gradients.
ExecutionPlan make_plan(const Workload& workload, const Resources& resources);

// Returns the hidden units of one task, in whole cache lines to avoid false sharing.
inline Range partition_units(Index unit_count, Index element_bytes, Index task_index,
                             Index task_count) {
  if (task_count == 1) return {0, unit_count};
  const Index units_per_line = kCacheLineBytes / element_bytes;
  const Range line_range =
      partition_range({0, ceil_div(unit_count, units_per_line)}, task_index, task_count);
  if (size(line_range) == 0) return {0, 0};
  return {line_range.begin * units_per_line,
          min_index(line_range.end * units_per_line, unit_count)};
}

}  // namespace fastlstm
