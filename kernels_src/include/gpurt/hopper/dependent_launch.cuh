// Programmatic dependent launch. A kernel whose Variant has `starts_early` may start before the previous one ends.
#pragma once

#include "gpurt/prelude.cuh"

namespace gpurt::hopper {

// The next kernel may start once every block has called this.
GPURT_INLINE void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

// A kernel that starts early must call this before it reads what the previous one writes, and before it writes.
GPURT_INLINE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace gpurt::hopper
