// Support for fork().
#pragma once

namespace fastlstm {

struct ForkHandlers {
  void (*before)() = nullptr;
  void (*in_parent)() = nullptr;
  void (*in_child)() = nullptr;
};

// Registers `handlers` for every later fork(). It has no effect on Windows.
void register_fork_handlers(const ForkHandlers& handlers);

// Returns true if this process was forked and has not called exec. Returns false if that is
// unknown.
bool is_forked_child();

// Needed only with libgomp, and not defined on Windows.
bool is_process_main_thread();

}  // namespace fastlstm
