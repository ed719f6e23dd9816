// How a layer call is partitioned across threads. sequence/planner.h creates the plan, and the
// context records it.
#pragma once

#include "range.h"

namespace fastlstm {

// A job is one direction of one shard of the batch. The jobs of a layer are distributed across
// teams. The threads of a team partition the hidden units, with a barrier after every stage.
struct ExecutionPlan {
  int team_count = 1;
  int team_size = 1;
  Index shard_count = 1;
  Index batch_block_size = 0;  // the maximum number of sequences in a batch block
  Index chunk_tokens = 0;      // the maximum number of tokens in a time chunk

  // The number of tasks for the GEMMs of a time chunk. More than team_size balances the load.
  Index chunk_task_count = 1;
  // Backward only: the team partitions the sequences instead of the hidden units, and needs
  // barriers only around the GEMMs of each time chunk.
  bool team_splits_batch = false;
  // If nonzero, each task runs some stacked layers, pipelined in blocks of this many timesteps.
  Index pipeline_block_steps = 0;
  // If true, team_size is 2: one task runs the input GEMM, one time chunk ahead of the recurrence.
  bool pipelines_input_gemm = false;
  bool is_too_small_for_threads = false;  // independent of the machine
  bool is_contended = false;              // the call was single-threaded because of backoff
  bool weights_fit_l2 = true;             // for one thread's part of the weights

  int thread_count() const { return team_count * team_size; }
};

}  // namespace fastlstm
