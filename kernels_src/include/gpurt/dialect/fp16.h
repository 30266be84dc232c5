// <cuda_fp16.h> where there is no CUDA toolkit.
#pragma once

#ifndef __HIPCC_RTC__  // hiprtc has all of it built in.
#include "gpurt/dialect/halves.h"

#define __CUDA_FP16_TYPES_EXIST__
GPURT_HALF_TYPES(__half, __half2, gpurt::f16, half)
using half = __half;
using half2 = __half2;
#endif
