// The stored number types, and conversion of one value at a time.
//
// Functions here are `static`: the kernels include this file under several instruction sets, and
// the linker must not keep one set's copy for all of them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fl {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};
struct Float8 {  // E4M3: no infinities, and 448 at most
  uint8_t bits;
};
enum class DType { bfloat16, float16, float32, float8 };

// Calls `body` with a value of the C++ type that `dtype` names.
template <class Body>
static inline auto with_type(DType dtype, Body body) {
  if (dtype == DType::bfloat16) return body(BFloat16{});
  if (dtype == DType::float16) return body(Float16{});
  if (dtype == DType::float8) return body(Float8{});
  return body(float{});
}

template <class To, class From>
static inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

static inline float widen(float x) { return x; }
static inline float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
static inline float widen(Float16 x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16, rest = x.bits & 0x7fffu;
  if (rest >= 0x7c00) return bit_cast<float>(sign | 0x7f800000 | rest << 13);
  if (rest < 0x0400) return bit_cast<float>(sign | bit_cast<uint32_t>(float(rest) * 0x1p-24f));
  return bit_cast<float>(sign | ((rest << 13) + ((127 - 15) << 23)));
}
static inline float widen(Float8 x) {
  if ((x.bits & 0x7f) == 0x7f) return __builtin_nanf("");
  return widen(Float16{uint16_t((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256;
}

// Each rounds to nearest, ties to even.
static inline void narrow(float x, float& out) { out = x; }
static inline void narrow(float x, BFloat16& out) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  out.bits = x != x ? 0x7fc0 : uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
static inline void narrow(float x, Float16& out) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const float size = __builtin_fabsf(x);
  const uint32_t bits = bit_cast<uint32_t>(size);
  uint32_t rest;
  if (x != x) {
    rest = 0x7e00;
  } else if (size >= 65520.f) {
    rest = 0x7c00;
  } else if (size < 0x1p-14f) {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    rest = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  } else {
    rest = (bits + 0xfff + (bits >> 13 & 1) - ((127 - 15) << 23)) >> 13;
  }
  out.bits = uint16_t(sign | rest);
}
// What is too large becomes the largest value.
static inline void narrow(float x, Float8& out) {
  const uint32_t sign = bit_cast<uint32_t>(x) >> 24 & 0x80;
  const float size = __builtin_fabsf(x) > 448.f ? 448.f : __builtin_fabsf(x);
  const uint32_t bits = bit_cast<uint32_t>(size);
  const uint32_t subnormal = bit_cast<uint32_t>(size + 0x1p14f) - bit_cast<uint32_t>(0x1p14f);
  const uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1) - ((127 - 7) << 23)) >> 20;
  out.bits = uint8_t(sign | (x != x ? 0x7f : size < 0x1p-6f ? subnormal : normal));
}

static constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
static constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }
static constexpr int greater(int a, int b) { return a > b ? a : b; }

}  // namespace fl
