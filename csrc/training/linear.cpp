#include "training/linear.h"

#include <algorithm>

#include "runtime/parallel.h"
#include "sequence/planner.h"

namespace fastlstm {
namespace {

template <class T>
T** make_row_pointers(const T* data, Index row_count, Index stride, Index padded_row_count,
                      Arena& arena) {
  T** const pointers = arena.allocate<T*>(padded_row_count);
  for (Index row = 0; row < padded_row_count; ++row) {
    pointers[row] = row < row_count ? const_cast<T*>(data) + row * stride : nullptr;
  }
  return pointers;
}

template <class T>
double estimate_gemm_nanoseconds(const KernelTable<T>& kernels, Index row_count, Index k, Index n) {
  constexpr double kVectorFmasPerNanosecond = 6;
  constexpr double kRowNanoseconds = 5;
  const double fma_count = double(k) * double(ceil_div(n, kernels.lanes));
  // The 2 extra rows model loading the weights, which dominates if row_count is small.
  return double(row_count + 2) * (fma_count / kVectorFmasPerNanosecond + kRowNanoseconds);
}

// out = bias + lhs * rhs. Threads partition the rows, or the columns if there are few rows.
template <class T>
void matmul(Context::Impl& context, const KernelTable<T>& kernels, PackedMatrix<T> rhs,
            const T* bias, Index row_count, const T* lhs, T* out) {
  context.begin_call();
  T** const lhs_rows = make_row_pointers(lhs, row_count, rhs.k, row_count, context.scratch);
  T** const out_rows = make_row_pointers<T>(out, row_count, rhs.n, row_count, context.scratch);
  const Index panel_count = ceil_div(rhs.n, kernels.panel_width);
  const bool splits_rows = row_count >= panel_count * 2;
  parallel_for_range(
      context, splits_rows ? row_count : panel_count,
      estimate_gemm_nanoseconds(kernels, row_count, rhs.k, rhs.n), [&](Range part, Thread& thread) {
        constexpr Index kRowsPerInterruptCheck = 16 * kMaxBatchBlockSize;
        const Range task_range = splits_rows ? part : Range{0, row_count};
        const Range columns = splits_rows ? Range{0, rhs.n}
                                          : Range{part.begin * kernels.panel_width,
                                                  min_index(part.end * kernels.panel_width, rhs.n)};
        for (Index row = task_range.begin; row < task_range.end; row += kRowsPerInterruptCheck) {
          const Index count = min_index(kRowsPerInterruptCheck, task_range.end - row);
          if (thread.should_stop(count * rhs.k * size(columns))) return;
          kernels.gemm.matmul({.m = count,
                               .n_range = columns,
                               .lhs = {lhs_rows + row, 0},
                               .rhs = rhs,
                               .out = {out_rows + row, 0},
                               .init = bias ? AccumulatorInit::kBias : AccumulatorInit::kZero,
                               .bias = bias});
        }
      });
}

}  // namespace

template <class T>
PackedMatrix<T> Linear<T>::pack(Context::Impl& context, Pass pass, Arena& memory) const {
  context.begin_call();
  const bool is_forward = pass == Pass::kForward;
  const UnpackedMatrix<T> matrix{
      .pointers = make_row_pointers(weight, output_size, input_size,
                                    round_up(output_size, kernels.panel_width), context.scratch),
      .is_column_major = is_forward,
      .k = is_forward ? input_size : output_size,
      .n = is_forward ? output_size : input_size};
  T* const packed = memory.allocate<T>(kernels.gemm.get_packed_size(matrix.k, matrix.n));
  const int task_count =
      choose_thread_count(context, 0.15 * double(input_size) * double(output_size));
  run_tasks(context, task_count,
            [&](Index task_index) { kernels.gemm.pack(matrix, task_index, task_count, packed); });
  return {packed, matrix.k, matrix.n};
}

template <class T>
void Linear<T>::forward(Context::Impl& context, PackedMatrix<T> packed, Index row_count, const T* x,
                        T* y) const {
  matmul(context, kernels, packed, bias, row_count, x, y);
}

template <class T>
void Linear<T>::compute_input_gradient(Context::Impl& context, PackedMatrix<T> packed,
                                       Index row_count, const T* d_y, T* d_x) const {
  matmul<T>(context, kernels, packed, nullptr, row_count, d_y, d_x);
}

// Uses the summation order of the recurrent layers: batch blocks within a shard, then shards. So
// the result is bitwise independent of the threads, which partition the shards and then the
// outputs.
template <class T>
void Linear<T>::compute_parameter_gradients(Context::Impl& context, Index row_count, const T* x,
                                            const T* d_y, T* d_weight, T* d_bias) const {
  context.begin_call();
  Arena& scratch = context.scratch;
  const Index weight_count = input_size * output_size;
  const Index shard_count =
      count_backward_shards(row_count, row_count, 1, weight_count * Index(sizeof(T)));
  const int thread_count = choose_thread_count(
      context, estimate_gemm_nanoseconds(kernels, output_size, row_count, input_size));
  const Index tasks_per_shard = ceil_div(thread_count, shard_count);
  const Index vector_count = ceil_div(output_size, kernels.lanes);
  const Index padded_output_size = round_up(output_size, kCacheLineBytes);
  const Index packed_size = kernels.gemm.get_packed_size(kMaxBatchBlockSize, input_size);

  T** const x_rows = make_row_pointers(x, row_count, input_size, row_count, scratch);
  T** const d_y_columns = make_row_pointers(d_y, output_size, 1, output_size, scratch);
  T* const shard_accumulators = scratch.allocate<T>(shard_count - 1, weight_count);
  auto* const accumulator_rows = scratch.allocate<T**>(shard_count);
  for (Index shard = 0; shard < shard_count; ++shard) {
    accumulator_rows[shard] =
        make_row_pointers<T>(shard ? shard_accumulators + (shard - 1) * weight_count : d_weight,
                             output_size, input_size, output_size, scratch);
  }
  double* const bias_accumulators = scratch.allocate<double>(shard_count, padded_output_size);
  std::fill_n(bias_accumulators, shard_count * padded_output_size, 0);
  T* const packed_inputs = scratch.allocate<T>(thread_count, packed_size);
  if (row_count == 0) std::fill_n(d_weight, weight_count, 0);

  const auto accumulate_shard = [&](Index shard, Range task_range, Thread& thread) {
    T* const packed = packed_inputs + thread.index() * packed_size;
    const Range shard_rows = partition_range({0, row_count}, shard, shard_count);
    const Index block_count = ceil_div(size(shard_rows), kMaxBatchBlockSize);
    for (Index block_index = 0; block_index < block_count; ++block_index) {
      const Range batch_block = partition_range(shard_rows, block_index, block_count);
      if (thread.should_stop(size(batch_block) * size(task_range) * input_size)) return;
      kernels.pack_rows({x_rows + batch_block.begin, 0}, {0, size(batch_block)}, size(batch_block),
                        input_size, packed);
      kernels.gemm.matmul(
          {.m = size(task_range),
           .n_range = {0, input_size},
           .lhs = {d_y_columns + task_range.begin, batch_block.begin * output_size},
           .rhs = {packed, size(batch_block), input_size},
           .out = {accumulator_rows[shard] + task_range.begin, 0},
           .init = block_index ? AccumulatorInit::kAccumulate : AccumulatorInit::kZero,
           .lhs_stride = output_size});
      kernels.sum_rows(d_y + batch_block.begin * output_size, output_size, size(batch_block),
                       task_range, bias_accumulators + shard * padded_output_size);
    }
  };
  run_threads(context, thread_count, shard_count * tasks_per_shard, [&](Thread& thread) {
    thread.parallel_for(shard_count * tasks_per_shard, [&](Index task_index) {
      const Range task_range =
          partition_range({0, vector_count}, task_index % tasks_per_shard, tasks_per_shard);
      if (size(task_range) == 0) return;
      accumulate_shard(task_index / tasks_per_shard,
                       {task_range.begin * kernels.lanes,
                        min_index(task_range.end * kernels.lanes, output_size)},
                       thread);
    });
    thread.parallel_for(shard_count > 1 ? thread_count : 0, [&](Index task_index) {
      for (Index shard = 1; shard < shard_count; ++shard) {
        kernels.add_rows({accumulator_rows[shard], 0}, {&d_weight, 0}, 1,
                         partition_range({0, weight_count}, task_index, thread_count));
      }
    });
  });
  for (Index output = 0; d_bias && output < output_size; ++output) {
    for (Index shard = 1; shard < shard_count; ++shard)
      bias_accumulators[output] += bias_accumulators[shard * padded_output_size + output];
    d_bias[output] = T(bias_accumulators[output]);
  }
}

template struct Linear<float>;
template struct Linear<double>;

}  // namespace fastlstm
