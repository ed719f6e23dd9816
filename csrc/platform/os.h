// The internal interface that linux.cpp, macos.cpp, posix.cpp and windows.cpp implement.
#pragma once

#include "platform/cores.h"
#include "range.h"

namespace fastlstm::os {

Topology read_topology();
// Returns this thread's affinity mask, or an empty set if it is unavailable.
CpuSet get_allowed_cpus();

// Returns the L2 size per performance core, or a value <= 0 if it is unavailable.
Index read_l2_bytes();
// Arm's feature registers are privileged, so this queries the operating system.
bool has_sdot();

// Returns null if the allocation fails.
char* map_pages(Index bytes);
void unmap_pages(char* memory, Index bytes);
// `memory` must be page-aligned.
void advise_huge_pages(char* memory, Index bytes);

}  // namespace fastlstm::os
