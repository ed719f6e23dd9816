// The process-wide thread pool. A call wakes only the workers that it needs, and never waits for a
// wake-up.
#pragma once

#include "fastlstm/engine.h"

namespace fastlstm {

// Implements Executor::run. The caller runs task 0, and then each task that no worker has started.
// If another call holds the pool, the caller runs all tasks. It never blocks on a lock, and
// allocates only to create missing workers.
void run_on_thread_pool(int count, Executor::Task task, void* data);

// Creates the workers for `count` tasks, and keeps them alive in the parent across fork().
void reserve_thread_pool(int count);

}  // namespace fastlstm
