// hipBLASLt's handles, its heuristic and its product.
#pragma once

#include "descriptors.h"
#include "kernels.h"

struct LtHandle {
  int device;
  std::string arch;
};

inline Handles<LtHandle> lt_handles;

// The handle's architecture, for a call that needs kernels.
inline std::string served_arch(Handle handle) {
  auto& [device, arch] = lt_handles.get(handle);
  require_current(device);
  // Stricter: AMD's prints an error and gives invalid_value, which a caller may take for a want of algorithms.
  require(serves(arch), Result::internal_error, "there are no kernels for this chip");
  return arch;
}

inline Product describe(Handle description_handle, Handle a, Handle b, Handle c, Handle d) {
  const Description& description = descriptions.get(description_handle);
  Product product = {layouts.get(a), layouts.get(b), layouts.get(c), layouts.get(d)};
  product.a.op = description.op_a;
  product.b.op = description.op_b;
  product.a.scale = description.a_scale;
  product.b.scale = description.b_scale;
  product.c.scale = description.c_scale;
  product.d.scale = description.d_scale;
  product.epilogue = description.epilogue;
  product.bias = description.bias;
  bool is_typed = product.has(Epilogue::bias) && description.bias_type != Type::unset;
  product.bias_type = is_typed ? description.bias_type : default_bias_type(product);
  return product;
}

// Since ROCm 6.1 it calls hipMalloc and hipMemset. Stricter: if either fails, AMD's ends the process.
EXPORTED Result hipblasLtCreate(Handle* out) {
  return call([&] {
    int device = current_device();
    if (!is_rocm_6_0()) allocate_for_handle(true);
    DeviceProperties properties;
    hipGetDevicePropertiesR0600(&properties, device);
    lt_handles.add(out, {device, std::string(properties.arch, strcspn(properties.arch, ":"))});
  });
}

EXPORTED Result hipblasLtDestroy(Handle handle) {
  return call([&] { lt_handles.remove(handle); });
}

EXPORTED Result hipblasLtGetVersion(Handle handle, int* version) {
  return call([&] {
    lt_handles.get(handle);
    require(version, Result::invalid_value, "there is nowhere to put the version");
    *version = is_rocm_6_0() ? 600 : 100'000;  // 100000 major + 100 minor + patch
  });
}

// Like AMD's, it leaves shapes unchecked, and succeeds with no results if it has no kernel.
EXPORTED Result hipblasLtMatmulAlgoGetHeuristic(Handle handle, Handle description, Handle a, Handle b, Handle c,
                                                Handle d, Handle preference, int most, HeuristicResult* results,
                                                int* count) {
  return call([&] {
    std::string arch = served_arch(handle);
    Product product = describe(description, a, b, c, d);
    size_t allowed = preferences.get(preference).max_workspace_bytes;
    require(most > 0 && results && count, Result::invalid_value, "there is nowhere to put the results");
    require(!is_set_to("STAND_IN_INTERNAL_ERROR", "heuristic"), Result::internal_error, "it is not implemented");
    memset(results, 0, most * sizeof *results);
    *count = 0;
    if (!has_kernel(product, arch) || is_set_to("STAND_IN_NO_ALGORITHM", "1")) return;
    for (uint64_t place = 0; place < kAlgorithmCount && *count < most; ++place) {
      uint64_t index = ranked(product, place);
      if (kWorkspaceBytes[index] > allowed) continue;
      results[(*count)++] = {{fingerprint(product, arch), index, allowed}, kWorkspaceBytes[index], Result::success, 1};
    }
  });
}

EXPORTED Result hipblasLtMatmul(Handle handle, Handle description, const float* alpha, void* a, Handle a_layout,
                                void* b, Handle b_layout, const float* beta, void* c, Handle c_layout,
                                void* d, Handle d_layout, const void* algorithm, void* workspace,
                                size_t workspace_bytes, Handle stream) {
  return call([&] {
    std::string arch = served_arch(handle);
    Product product = describe(description, a_layout, b_layout, c_layout, d_layout);
    require(alpha && beta && c && d, Result::invalid_value, "alpha, beta, C or D is null");
    require(workspace || !workspace_bytes, Result::invalid_value, "the workspace is null");
    require(product.c.type == product.d.type, Result::invalid_enum, "C and D differ in type");
    require(product.d.batch > 0, Result::invalid_value, "the batch is empty");
    check_shapes(product);
    require(!is_set_to("STAND_IN_INTERNAL_ERROR", "matmul"), Result::internal_error, "the launch failed");
    if (is_set_to("STAND_IN_INTERNAL_ERROR", "abort")) {
      puts("hipBLASLt gives up");
      fflush(stdout);
      abort();
    }
    require(has_kernel(product, arch), Result::internal_error, "there is no kernel for these types on this chip");

    Algorithm chosen = {fingerprint(product, arch), 0};  // null lets the library choose
    if (algorithm) memcpy(&chosen, algorithm, sizeof chosen);
    bool was_given = chosen.problem == fingerprint(product, arch) && chosen.index < kAlgorithmCount;
    require(was_given, Result::internal_error, "the heuristic did not give this algorithm for this problem");
    product.used_workspace_bytes = kWorkspaceBytes[chosen.index];
    require(product.used_workspace_bytes <= workspace_bytes, Result::invalid_value, "the workspace is too small");
    require(Handle(workspace) % 16 == 0, Result::invalid_value, "the workspace is not aligned to 16 bytes");

    product.a.start = a;
    product.b.start = b;
    product.c.start = c;
    product.d.start = d;
    product.alpha = {*alpha};
    product.beta = {*beta};
    product.workspace = workspace;
    product.workspace_bytes = workspace_bytes;
    submit(handle, stream, product);
  });
}
