#include "sequence/planner.h"

#include <algorithm>

namespace fastlstm {
namespace {

// Approximate costs for a recent server core. A stage costs several barrier latencies, because it
// also waits for the slowest thread and for that thread's last stores.
constexpr double kBarriersPerStage = 3;
constexpr double kSharedLinesPerBarrier = 16;  // cross-core line transfers overlap
constexpr double kVectorFmasPerCycle = 2;
constexpr double kPointwiseCycles = 40;     // per vector of hidden units
constexpr double kQuantizationCycles = 80;  // per lhs row of a quantized GEMM
constexpr double kSlowCoreSpeed =
    // The throughput of an efficiency core, relative to a performance core.
    0.4;
constexpr double kL1BytesPerCycle = 96;
constexpr double kL2BytesPerCycle = 48;

// The weight gradients are read and written once per time chunk.
constexpr Index kBackwardChunkTokens = 256;
constexpr double kBarriersPerChunk = 4;

constexpr ExecutionPlan kSerialPlan{};

// Returns about steps / block_count, as a multiple of the microkernel's row count.
Index choose_block_steps(Index steps, Index block_count) {
  constexpr Index kTileRows = 6;
  return std::clamp(steps / block_count / kTileRows * kTileRows, kTileRows, kMaxBatchBlockSize);
}

// The gradients are floats even if the weights are quantized.
Index compute_gradient_bytes(const Workload& workload) {
  return (workload.input_weight_count + workload.recurrent_weight_count) * workload.element_bytes *
         workload.values_per_element;
}

// Each shard accumulates its own copy of the weight gradients, so larger weights use a single
// shard.
constexpr Index kMaxShardGradientBytes = 3 << 19;

// In the backward pass, a single shard uses large batch blocks, so that many threads can partition
// them.
Index get_max_batch_block_size(const Workload& workload) {
  if (!workload.is_backward) return kMaxBatchBlockSize;
  return compute_gradient_bytes(workload) > kMaxShardGradientBytes
             ? kBackwardChunkTokens
             : kBackwardChunkTokens / kCheckpointInterval;
}

Index compute_batch_block_size(const Workload& workload, Index shard_count) {
  const Index shard_size = max_index(1, ceil_div(workload.batch_size, shard_count));
  return ceil_div(shard_size, ceil_div(shard_size, get_max_batch_block_size(workload)));
}

// A trade-off: the gate scratch of a long time chunk exceeds the cache, but each chunk reads and
// writes all weight gradients.
Index choose_backward_chunk_tokens(const Workload& workload, const ExecutionPlan& plan) {
  constexpr Index kCachedBytes = 512 << 10;
  const Index min_tokens =
      max_index(workload.segment_steps * plan.batch_block_size,
                workload.is_quantized() ? kBackwardChunkTokens * 3 / 4 : kMaxBatchBlockSize);
  const Index cached_tokens = max_index(kCachedBytes, compute_gradient_bytes(workload)) /
                              (workload.gate_scratch_size * workload.element_bytes);
  const Index max_tokens = max_index(min_tokens, min_index(cached_tokens, kBackwardChunkTokens));
  if (workload.token_count <= max_tokens) return max_tokens;
  // Balance the chunk lengths, since a short last chunk would be below kMinTokensToQuantize.
  const Index segment_tokens =
      workload.segment_steps * compute_batch_block_size(workload, plan.shard_count);
  const Index segment_count = ceil_div(workload.max_length, workload.segment_steps);
  const Index chunk_count = ceil_div(segment_count, max_tokens / segment_tokens);
  return max_index(workload.segment_steps * plan.batch_block_size,
                   segment_tokens * ceil_div(segment_count, chunk_count));
}

double estimate_serial_cycles(const Workload& workload) {
  const double weight_count = double(workload.input_weight_count + workload.recurrent_weight_count);
  const double cycles_per_token =
      std::max(weight_count / double(workload.lanes) / kVectorFmasPerCycle,
               weight_count * double(workload.element_bytes) / kL2BytesPerCycle);
  return cycles_per_token * double(workload.token_count) *
         double(workload.direction_count * workload.layer_count) * (workload.is_backward ? 2 : 1);
}

int count_fast_threads(const Resources& resources) {
  return resources.costs.threads - resources.costs.slow_threads;
}

bool fits_l2(Index bytes, const Resources& resources) {
  return bytes <= resources.l2_bytes * 3 / 4;
}

double estimate_cycles(const Workload& workload, const Resources& resources,
                       const ExecutionPlan& plan) {
  const Index line_count = ceil_div(workload.hidden_size * workload.element_bytes, kCacheLineBytes);
  const double unit_fraction = double(ceil_div(line_count, plan.team_size)) / double(line_count);
  const auto estimate_gemm_cycles = [&](Index weight_count, double m, double fraction) {
    const double bytes = double(weight_count * workload.element_bytes) * fraction;
    const double bytes_per_cycle = bytes <= kL1Bytes ? kL1BytesPerCycle
                                   : fits_l2(Index(bytes), resources)
                                       ? kL2BytesPerCycle
                                       : resources.speed.l3_bytes_per_cycle;
    const double fma_count = double(weight_count) * fraction * m / double(workload.lanes);
    const double quantization_cycles =
        workload.is_quantized() && weight_count > 0 ? m * kQuantizationCycles : 0;
    return std::max(bytes / bytes_per_cycle, fma_count / kVectorFmasPerCycle) + quantization_cycles;
  };
  const Index shard_size = ceil_div(workload.batch_size, plan.shard_count);
  const double mean_active_count = double(shard_size) * double(workload.token_count) /
                                   double(workload.batch_size * workload.max_length);
  const Index batch_block_size = compute_batch_block_size(workload, plan.shard_count);
  const double sequences_per_thread = plan.team_splits_batch
                                          ? mean_active_count *
                                                double(ceil_div(batch_block_size, plan.team_size)) /
                                                double(batch_block_size)
                                          : mean_active_count;
  const double fraction = plan.team_splits_batch ? 1 : unit_fraction;
  double step_cycles =
      estimate_gemm_cycles(workload.recurrent_weight_count, sequences_per_thread, fraction);
  step_cycles += sequences_per_thread * fraction *
                 double(ceil_div(workload.hidden_size, workload.lanes)) * kPointwiseCycles;
  if (plan.team_size > 1) {
    // Threads exchange h in the forward pass, and the gradients of all four gates in the backward
    // pass.
    const double exchanged_lines = sequences_per_thread * double(line_count) *
                                   (workload.is_backward ? 4 : 1) * (1 - unit_fraction);
    const double barriers_per_step =
        plan.team_splits_batch
            ? kBarriersPerChunk * std::max(mean_active_count / kBackwardChunkTokens,
                                           1 / double(workload.max_length))
            : double(workload.stage_count);
    const double barrier_count =
        barriers_per_step * kBarriersPerStage +
        double(workload.stage_count) * exchanged_lines / kSharedLinesPerBarrier;
    step_cycles +=
        barrier_count * resources.costs.barrier_nanoseconds * resources.speed.cycles_per_nanosecond;
  }
  const Index chunk_weight_count =
      workload.is_backward ? 2 * workload.input_weight_count + workload.recurrent_weight_count
                           : workload.input_weight_count;
  const double job_cycles =
      step_cycles * double(workload.max_length) +
      estimate_gemm_cycles(chunk_weight_count, mean_active_count * double(workload.max_length),
                           workload.is_backward ? 1. / plan.team_size : unit_fraction);
  const Index job_count = plan.shard_count * workload.direction_count;
  const int slow_thread_count = plan.thread_count() - count_fast_threads(resources);
  // Efficiency cores claim fewer jobs, but one of them may claim the last job.
  const double jobs_per_team =
      slow_thread_count > 0
          ? double(job_count) / (plan.thread_count() - slow_thread_count * (1 - kSlowCoreSpeed)) +
                1 / kSlowCoreSpeed - 1
          : double(ceil_div(job_count, plan.team_count));
  const double start_nanoseconds = resources.costs.estimate_start_nanoseconds(plan.thread_count());
  return job_cycles * jobs_per_team * double(workload.layer_count) +
         start_nanoseconds * resources.speed.cycles_per_nanosecond;
}

// Each of plan.team_count threads runs a range of layers, one layer time block behind its
// predecessor.
double estimate_layer_pipeline_cycles(const Workload& workload, const Resources& resources,
                                      const ExecutionPlan& plan) {
  constexpr double kBlockOverheadCycles = 600;
  const double layer_cycles =
      estimate_cycles(workload, resources, kSerialPlan) / double(workload.layer_count);
  const double line_count = double(workload.batch_size * plan.pipeline_block_steps *
                                   workload.hidden_size * workload.element_bytes / kCacheLineBytes);
  const double handoff_nanoseconds = (kBarriersPerStage + line_count / kSharedLinesPerBarrier) *
                                     resources.costs.barrier_nanoseconds;
  const Index block_count = ceil_div(workload.max_length, plan.pipeline_block_steps);
  const double phase_cycles = double(ceil_div(workload.layer_count, plan.team_count)) *
                              (layer_cycles / double(block_count) + kBlockOverheadCycles);
  return double(block_count + plan.team_count - 1) *
             (phase_cycles + handoff_nanoseconds * resources.speed.cycles_per_nanosecond) +
         resources.costs.estimate_start_nanoseconds(plan.thread_count()) *
             resources.speed.cycles_per_nanosecond;
}

double estimate_input_pipeline_cycles(const Workload& workload, const Resources& resources,
                                      const ExecutionPlan& plan) {
  Workload recurrent_workload = workload;
  recurrent_workload.input_weight_count = 0;
  const double recurrent_cycles = estimate_cycles(recurrent_workload, resources, kSerialPlan);
  const double input_cycles = estimate_cycles(workload, resources, kSerialPlan) - recurrent_cycles;
  const double chunk_count = double(ceil_div(workload.token_count, plan.chunk_tokens));
  // The pre-activations are prefetched one timestep early, so their transfers cost half as much.
  const double line_count = double(workload.token_count * workload.hidden_size *
                                   workload.element_bytes / kCacheLineBytes);
  const double barrier_count =
      double(workload.layer_count) *
      (chunk_count * kBarriersPerStage + line_count / kSharedLinesPerBarrier / 2);
  const double nanoseconds = barrier_count * resources.costs.barrier_nanoseconds +
                             resources.costs.estimate_start_nanoseconds(plan.thread_count());
  return std::max(recurrent_cycles, input_cycles) +
         std::min(recurrent_cycles, input_cycles) / chunk_count +
         nanoseconds * resources.speed.cycles_per_nanosecond;
}

// Returns the fastest parallel plan, or `serial_plan` if that is faster.
ExecutionPlan find_fastest_plan(const Workload& workload, const Resources& resources,
                                const ExecutionPlan& serial_plan) {
  // Plans with barriers exclude efficiency cores, which would delay all other threads.
  const int thread_count = count_fast_threads(resources);
  ExecutionPlan best_plan = serial_plan;
  double min_cycles = estimate_cycles(workload, resources, serial_plan);
  const auto evaluate_plan = [&](const ExecutionPlan& plan, double cost) {
    if (cost >= min_cycles) return;
    min_cycles = cost;
    best_plan = plan;
  };

  // A tie-breaker: among equally fast plans, prefer the one with fewer threads.
  constexpr double kCostPerThread = 0.001;
  const auto evaluate_team_plan = [&](ExecutionPlan plan, Index max_team_count,
                                      Index jobs_per_team) {
    if (!workload.is_backward)
      plan.shard_count = std::clamp<Index>(
          max_team_count * jobs_per_team / workload.direction_count, 1, workload.batch_size);
    plan.team_count = int(min_index(max_team_count, plan.shard_count * workload.direction_count));
    evaluate_plan(plan, estimate_cycles(workload, resources, plan) *
                            (1 + kCostPerThread * plan.thread_count()));
  };
  const Index line_count = ceil_div(workload.hidden_size * workload.element_bytes, kCacheLineBytes);
  const Index batch_block_size = compute_batch_block_size(workload, serial_plan.shard_count);
  for (ExecutionPlan plan = serial_plan; plan.team_size <= thread_count; ++plan.team_size) {
    plan.team_splits_batch = false;
    // Also try fewer teams, because waking fewer threads may be faster.
    for (Index team_count = thread_count / plan.team_size;
         team_count > 0 && plan.team_size <= line_count; team_count /= 2) {
      evaluate_team_plan(plan, team_count, 1);
    }
    plan.team_splits_batch =
        workload.is_backward && 1 < plan.team_size && plan.team_size <= batch_block_size;
    if (plan.team_splits_batch) evaluate_team_plan(plan, thread_count / plan.team_size, 1);
  }
  if (resources.costs.slow_threads > 0) {
    for (const Index jobs_per_thread : {2, 4, 8})
      evaluate_team_plan(serial_plan, resources.costs.threads, jobs_per_thread);
  }
  if (workload.is_backward || workload.direction_count == 2) return best_plan;

  if (workload.layer_count > 1 && workload.batch_size <= kMaxBatchBlockSize && thread_count > 1) {
    // Short blocks fill the pipeline sooner, and long blocks reuse the input weights more.
    const ExecutionPlan plan{
        .team_count =
            int(ceil_div(workload.layer_count, ceil_div(workload.layer_count, thread_count))),
        .pipeline_block_steps = choose_block_steps(workload.max_length, 16)};
    evaluate_plan(plan, estimate_layer_pipeline_cycles(workload, resources, plan));
  }
  if (workload.batch_size == 1 && thread_count > 1) {
    const ExecutionPlan plan{.team_size = 2,
                             .chunk_tokens = choose_block_steps(workload.token_count, 8),
                             .pipelines_input_gemm = true};
    evaluate_plan(plan, estimate_input_pipeline_cycles(workload, resources, plan));
  }
  return best_plan;
}

}  // namespace

bool may_use_threads(const Workload& workload) {
  constexpr double kMinParallelCycles = 16'000;
  return estimate_serial_cycles(workload) > kMinParallelCycles;
}

Index count_backward_shards(Index batch_size, Index token_count, Index direction_count,
                            Index weight_bytes) {
  constexpr Index kMaxShards = 16;
  constexpr Index kMinTokensPerShard = 32;
  if (weight_bytes > kMaxShardGradientBytes) return 1;
  const Index max_shard_count =
      std::min({kMaxShards, batch_size, token_count / kMinTokensPerShard,
                max_index(2 / direction_count, 2 * batch_size / kMaxBatchBlockSize)});
  Index shard_count = 1;
  while (2 * shard_count <= max_shard_count) shard_count *= 2;
  return shard_count;
}

ExecutionPlan make_plan(const Workload& workload, const Resources& resources) {
  const Index bytes =
      (workload.input_weight_count + workload.recurrent_weight_count) * workload.element_bytes;
  ExecutionPlan plan;
  if (workload.is_backward)
    plan.shard_count =
        count_backward_shards(workload.batch_size, workload.token_count, workload.direction_count,
                              compute_gradient_bytes(workload));
  if (resources.costs.threads > 1 && workload.token_count > 0)
    plan = find_fastest_plan(workload, resources, plan);
  plan.batch_block_size = workload.is_backward
                              ? compute_batch_block_size(workload, plan.shard_count)
                              : std::clamp<Index>(workload.batch_size, 1, kMaxBatchBlockSize);
  plan.weights_fit_l2 = fits_l2(plan.team_splits_batch ? bytes : bytes / plan.team_size, resources);
  plan.chunk_task_count = plan.team_size;
  if (plan.pipelines_input_gemm) return plan;
  // Weights that fit in L2 are cheap to reread, so use short time chunks whose pre-activations fit
  // in L1.
  const Index forward_chunk_tokens =
      plan.weights_fit_l2 ? kMaxBatchBlockSize : kMaxForwardChunkTokens;
  plan.chunk_tokens = std::clamp<Index>(
      workload.token_count, 1,
      workload.is_backward ? choose_backward_chunk_tokens(workload, plan) : forward_chunk_tokens);
  if (workload.is_backward && plan.team_size > 1) {
    constexpr Index kMinTaskMultiplyAdds = 4 << 20;
    const Index multiply_adds_per_member =
        plan.chunk_tokens * (workload.input_weight_count + workload.recurrent_weight_count) /
        plan.team_size;
    plan.chunk_task_count *=
        std::clamp<Index>(multiply_adds_per_member / kMinTaskMultiplyAdds, 1, 4);
  }
  return plan;
}

}  // namespace fastlstm
