// <assert.h>. It follows the user's macros, and like C's own it looks at NDEBUG each time that it is included.

#if defined(NDEBUG)
#undef assert
#define assert(...) static_cast<void>(0)
#elif !defined(__CUDACC_RTC__)  // NVRTC has its own.
#undef assert
#define assert(...) \
  ((__VA_ARGS__) ? static_cast<void>(0) : __assert_fail(#__VA_ARGS__, __FILE__, __LINE__, __PRETTY_FUNCTION__))
#endif
