// <stdio.h>, <stdlib.h> and <string.h>. The run-time compilers have printf, malloc and memcpy built in.
#pragma once

#if defined(__CUDACC_RTC__) || defined(__HIPCC_RTC__)

namespace std {
using ::abs, ::free, ::malloc, ::memcpy, ::memset, ::printf, ::size_t;
}

#else

#include <cstdio>
#include <cstdlib>
#include <cstring>

#endif
