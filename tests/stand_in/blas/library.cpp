// The stand-in for libhipblas.so and libhipblaslt.so: one library under both names, so that it builds quickly.
//
// Statuses follow AMD's sources as of ROCm 6.3. Where those would crash, hang or corrupt memory, this one returns
// an error, and a comment says "stricter". Three variables are read at each call:
//
//   STAND_IN_ROCM=6.0        hipBLASLt is version 0.6 and has only its kernels, where otherwise it is 1.0
//   STAND_IN_NO_ALGORITHM=1  the heuristic finds nothing
//   STAND_IN_INTERNAL_ERROR  "heuristic" or "matmul" makes that call fail so; with "abort", a product ends the process

#include "hipblas.h"
#include "hipblaslt.h"
