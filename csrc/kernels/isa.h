// All that differs between instruction sets: four tile constants and three instructions.
// The rest is written once, in the compiler's vector types.
#pragma once

#include "../kernels.h"

#if defined(FL_EMULATE) || defined(FL_SCALAR)
#define FL_PORTABLE
#elif defined(FL_NEON)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#define FL_INLINE inline __attribute__((always_inline))
#define FL_UNROLL _Pragma("GCC unroll 32")

namespace fl {
namespace {

// A tile's sums, one vector of each weight column and one input must fit the registers together.
#if defined(FL_AVX512) || defined(FL_AVX512BF16)
constexpr int kLanes = 16, kPanelVectors = 4, kTileRows = 6;  // 24 sums of 32 registers
#elif defined(FL_AVX2)
constexpr int kLanes = 8, kPanelVectors = 2, kTileRows = 6;  // 12 of 16
#elif defined(FL_NEON)
constexpr int kLanes = 4, kPanelVectors = 4, kTileRows = 5;  // 20 of 32: inputs take a register each
#else
constexpr int kLanes = 4, kPanelVectors = 2, kTileRows = 4;  // 8 of 16: products need their own
#endif
constexpr int kPanel = kLanes * kPanelVectors;

#ifdef FL_AVX512BF16
constexpr bool kHasPairDot = true;
#else
constexpr bool kHasPairDot = false;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));

// Has the value computed here, into a register. Left alone, GCC reorders a tile and spills its sums.
FL_INLINE void pin([[maybe_unused]] Floats& x) {
#if defined(FL_NEON)
  asm volatile("" : "+w"(x));
#elif defined(__x86_64__) && !defined(FL_EMULATE)
  asm volatile("" : "+v"(x));
#endif
}

// a * b + c
FL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(FL_PORTABLE)
  return a * b + c;
#elif defined(FL_NEON)
  return vfmaq_f32(c, a, b);
#elif defined(FL_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  return _mm512_fmadd_ps(a, b, c);
#endif
}

FL_INLINE Floats widen_halves(Shorts halves) {
#if defined(FL_PORTABLE)
  Floats out{};
  for (int i = 0; i < kLanes; ++i) out[i] = widen(Float16{halves[i]});
  return out;
#elif defined(FL_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#elif defined(FL_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#endif
}

// c + the dot product of each lane's two bfloat16 values in a and b.
FL_INLINE Floats pair_dot(Words a, Words b, Floats c) {
#if defined(FL_AVX512BF16) && !defined(FL_PORTABLE)
  return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
#else
  c = multiply_add((Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u), c);
  return multiply_add((Floats)(a << 16), (Floats)(b << 16), c);
#endif
}

}  // namespace
}  // namespace fl
