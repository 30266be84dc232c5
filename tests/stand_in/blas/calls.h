// What every call shares: the lock, the way it fails, and handles.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "../runtime/library_work.h"
#include "abi.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

extern "C" Status hipGetDevice(int*);
extern "C" Status hipGetDevicePropertiesR0600(DeviceProperties*, int);
extern "C" Status hipGetLastError();
extern "C" const char* hipGetErrorString(Status);

struct Refusal {
  Result result;
  const char* reason;
};

inline void require(bool holds, Result otherwise, const char* reason) {
  if (!holds) throw Refusal{otherwise, reason};
}

inline std::mutex big_lock;

// AMD's statuses say little, so the reason is printed.
template <class Body>
Result call(Body body) {
  std::lock_guard guard(big_lock);
  try {
    body();
    return Result::success;
  } catch (Refusal refusal) {
    fprintf(stderr, "stand-in: BLAS call refused: %s\n", refusal.reason);
    return refusal.result;
  }
}

// Read at each call, so that a test can change it.
inline bool is_set_to(const char* variable, const char* value) {
  const char* found = getenv(variable);
  return found && !strcmp(found, value);
}

// Stricter: AMD's handles are pointers, and only null is noticed. Each kind is counted from an address of its own.
template <class T>
struct Handles {
  std::map<Handle, T>& objects = *new std::map<Handle, T>();  // finalisers may call in while the process exits
  Handle latest = Handle(this) << 16;

  void add(Handle* out, const T& object) {
    require(out, Result::invalid_value, "there is nowhere to put the handle");
    objects.emplace(*out = ++latest, object);
  }

  T& get(Handle handle) {
    auto found = objects.find(handle);
    require(found != objects.end(), Result::not_initialized, "a handle is unknown, destroyed or of another kind");
    return found->second;
  }

  void remove(Handle handle) {
    get(handle);
    objects.erase(handle);
  }
};

inline int current_device() {
  int device;
  require(!hipGetDevice(&device), Result::not_initialized, "no device is visible");
  return device;
}

// Stricter: AMD's choose kernels for the handle's device, and launch them on the current one.
inline void require_current(int device) {
  require(device == current_device(), Result::invalid_value, "the handle's device is not the current one");
}
