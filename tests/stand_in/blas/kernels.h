// Which products hipBLASLt has kernels for. It follows AMD's documentation and the kernels in ROCm 6.0 and 6.3.
#pragma once

#include <string>

#include "calls.h"
#include "numbers.h"
#include "product.h"

inline bool is_rocm_6_0() { return is_set_to("STAND_IN_ROCM", "6.0"); }

// gfx908 stands for every chip that a build of the library leaves out.
inline bool serves(const std::string& arch) {
  return arch == "gfx90a" || arch == "gfx942" || (arch != "gfx908" && !is_rocm_6_0());
}

inline Type default_bias_type(const Product& product) {
  Type out = product.d.type;
  if (!is_fp8(product.a.type)) return out;
  return out == Type::f32 || out == Type::bf16 ? Type::bf16 : Type::f16;
}

inline bool has_fp8_kernel(const Product& product, const std::string& arch) {
  bool has_ocp = arch == "gfx950" || arch == "gfx1201";
  auto is_native = [&](Type type) { return arch == "gfx942" ? is_fnuz(type) : has_ocp && is_ocp(type); };
  Type a = product.a.type, b = product.b.type, out = product.d.type;
  if (!is_native(a) || !is_native(b)) return false;
  if ((product.c.scale || product.d.scale) && !is_fp8(out)) return false;
  if (!is_rocm_6_0()) return out == Type::f32 || out == Type::f16 || out == Type::bf16 || is_native(out);
  if (is_e5m2(a) && is_e5m2(b)) return false;
  return out == Type::f32 || (out == Type::f16 && product.bias_type == Type::f16);
}

inline bool has_kernel(const Product& product, const std::string& arch) {
  Type in = product.a.type, out = product.d.type;
  if (product.c.type != out) return false;
  if (product.bias_type != Type::f32 && product.bias_type != default_bias_type(product)) return false;
  if (is_fp8(in)) return has_fp8_kernel(product, arch);
  if (product.b.type != in || product.a.scale || product.b.scale || product.c.scale || product.d.scale) return false;
  if (in == Type::bf16 && out == Type::f32) return arch != "gfx90a" && !is_rocm_6_0();  // undocumented, and patchy
  return (in == Type::f32 || in == Type::f16 || in == Type::bf16) && (out == in || out == Type::f32);
}

// What each algorithm needs.
constexpr size_t kWorkspaceBytes[] = {0, 96 << 10, 0};
constexpr uint64_t kAlgorithmCount = std::size(kWorkspaceBytes);

// The one with a workspace leads for long sums, so that callers who take the first meet both kinds.
inline uint64_t ranked(const Product& product, uint64_t place) {
  return (place + (product.a.width() >= 64)) % kAlgorithmCount;
}

// Stricter: an algorithm serves only the very problem that it was found for.
inline uint64_t fingerprint(const Product& product, const std::string& arch) {
  uint64_t hash = std::hash<std::string>()(arch);
  auto mix = [&](std::initializer_list<int64_t> values) {
    for (int64_t value : values) hash = (hash ^ value) * 0x100000001b3;
  };
  for (const Matrix& each : {product.a, product.b, product.c, product.d}) {
    mix({int(each.type), each.rows, each.columns, each.leading, each.batch, each.stride, int(each.op), !each.scale});
  }
  mix({int(product.epilogue), int(product.bias_type)});
  return hash;
}
