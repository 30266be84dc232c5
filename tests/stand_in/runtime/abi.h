// The values and layouts of HIP's C interface. test_strictness.py holds them against hip-python's.
#pragma once

#include <cstddef>
#include <cstdint>

using Handle = uintptr_t;

enum Status {
  success = 0,
  invalid_value = 1,
  out_of_memory = 2,
  invalid_configuration = 9,
  invalid_memcpy_direction = 21,
  no_device = 100,
  invalid_device = 101,
  invalid_image = 200,
  no_binary_for_gpu = 209,
  invalid_handle = 400,
  illegal_state = 401,
  not_found = 500,
  not_ready = 600,
  illegal_address = 700,
  peer_already_enabled = 704,
  context_is_destroyed = 709,
  launch_failure = 719,
  grid_too_large = 720,
  not_supported = 801,
  capture_unsupported = 900,
  capture_invalidated = 901,
  capture_merge = 902,
  capture_unmatched = 903,
  capture_unjoined = 904,
  capture_isolation = 905,
  captured_event = 907,
  capture_wrong_thread = 908,
};

enum class CaptureStatus { none, active, invalidated };
enum class CaptureMode : unsigned { global, per_thread, relaxed };

constexpr Handle kLegacyStream = 1, kPerThreadStream = 2;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventBlockingSync = 1, kEventDisableTiming = 2;
constexpr unsigned kMemcpyDefault = 4;
constexpr int kAllocationPinned = 1, kLocationDevice = 1, kPoolReleaseThreshold = 4;
constexpr int kPoolReservedNow = 5, kPoolUsedNow = 7;
constexpr int kPointerDeviceOrdinal = 9;
constexpr int kFunctionMaxThreads = 0, kFunctionSharedBytes = 1;

// The start of hipMemPoolProps.
struct PoolProperties {
  int allocation_type, handle_types, location_type, location_id;
};

// hipDeviceProp_tR0600. The fields that gpurt has no use for are left zero.
struct DeviceProperties {
  char name[256];
  char uuid[16], other_identifiers[16];
  size_t memory_bytes, shared_bytes;
  int registers, warp_size;
  size_t pitch;
  int max_threads, max_block[3], max_grid[3];
  char clocks_and_alignments[40];
  int multiprocessors;
  char limits[192];
  int pci_bus, pci_device, pci_domain;
  char features[92];
  int cooperative_launch;
  char more_features[468];
  char arch[256];
  char amd_features[56];
};
static_assert(sizeof(DeviceProperties) == 1472);
