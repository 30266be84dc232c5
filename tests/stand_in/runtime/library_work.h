// What the stand-in libraries ask of the runtime, in place of the kernels that AMD's would launch.
#pragma once

#include <functional>
#include <vector>

#include "abi.h"

struct Extent {
  const void* start;
  size_t size;
};

struct LibraryWork {
  Handle owner, stream;  // the owner is the library's handle
  std::vector<Extent> extents;
  std::function<void()> run;
};

#pragma GCC visibility push(default)
extern "C" {

// Gives illegal_state if the owner has unfinished work that this would not wait for.
Status standInSubmit(const LibraryWork& work);

// Disturbs open captures as hipMalloc does and, if the memory is to be cleared, as hipMemset does.
Status standInAllocate(bool cleared);
}
#pragma GCC visibility pop
