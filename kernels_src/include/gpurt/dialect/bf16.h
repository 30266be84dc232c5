// <cuda_bf16.h> where there is no CUDA toolkit.
#pragma once

#include "gpurt/dialect/fp16.h"
#include "gpurt/dialect/halves.h"

#define __CUDA_BF16_TYPES_EXIST__
GPURT_HALF_TYPES(__nv_bfloat16, __nv_bfloat162, gpurt::bf16, bfloat16)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
