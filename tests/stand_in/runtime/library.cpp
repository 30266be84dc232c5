// The stand-in for libamdhip64.so, as one translation unit so that it builds quickly.
//
// Error codes and capture rules follow AMD's runtime as of ROCm 6.3. Where that one would crash or corrupt
// memory, this one returns an error, and a comment says "stricter".

#include "devices.h"
#include "events.h"
#include "graphs.h"
#include "libraries.h"
#include "memory.h"
#include "modules.h"
#include "streams.h"
