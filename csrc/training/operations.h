// Multithreaded wrappers of the training kernels. All arrays are contiguous.
#pragma once

#include <numeric>

#include "dispatch/table.h"
#include "runtime/parallel.h"

namespace fastlstm {

template <class T>
struct TrainingOperations {
  Context::Impl& context;
  const KernelTable<T>& kernels;

  // `derivatives` may be null.
  void activate(const Activation& activation, Index count, const T* x, T* y, T* derivatives) const {
    run_parallel(count, 0.2,
                 [&](Range range) { kernels.activate(activation, x, y, derivatives, range); });
  }

  void compute_cross_entropy(const CrossEntropyParams<T>& arguments, Index row_count) const {
    run_parallel(row_count, 30 + 0.3 * double(arguments.class_count),
                 [&](Range range) { kernels.compute_softmax_cross_entropy(arguments, range); });
  }

  void apply_adam(const AdamParams<T>& arguments, Index count) const {
    run_parallel(count, 0.25, [&](Range range) { kernels.apply_adam(arguments, range); });
  }

  // Sums blocks of a fixed size, so that the result is independent of the thread count.
  double compute_squared_norm(Index count, T* values) const {
    constexpr Index kBlockSize = 8 << 10;
    std::vector<double> sums(ceil_div(count, kBlockSize));
    run_parallel(Index(sums.size()), 0.1 * kBlockSize, [&](Range blocks) {
      for (Index block = blocks.begin; block < blocks.end; ++block) {
        const Index offset = block * kBlockSize;
        kernels.add_squared_norms({&values, offset}, 1, min_index(kBlockSize, count - offset),
                                  &block, sums.data());
      }
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  // sums[n] = the sum of the rows whose label is n. Each thread owns a range of labels, and adds
  // their rows in order.
  void sum_by_label(Index count, Index width, T* rows, const std::int64_t* labels,
                    Index label_count, T* sums) const {
    const double element_count = double(count + label_count) * double(width);
    run_parallel(label_count, 0.1 * element_count / double(label_count + 1),
                 [&](Range task_labels) {
                   std::fill(sums + task_labels.begin * width, sums + task_labels.end * width, 0);
                   for (Index row = 0; row < count; ++row) {
                     const Index label = labels[row];
                     if (label < task_labels.begin || label >= task_labels.end) continue;
                     kernels.add_rows({&rows, row * width}, {&sums, label * width}, 1, {0, width});
                   }
                 });
  }

  template <class Body>
  void run_parallel(Index count, double nanoseconds_per_item, Body body) const {
    context.begin_call();
    parallel_for_range(context, count, double(count) * nanoseconds_per_item,
                       [&](Range range, Thread&) { body(range); });
  }
};

}  // namespace fastlstm
