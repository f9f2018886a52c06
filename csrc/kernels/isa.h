// All that differs between instruction sets: a few constants, and a few instructions.
// The rest is written once, in the compiler's vector types.
#pragma once

#include "../kernels.h"

#ifdef FL_NEONDOT
#define FL_NEON
#endif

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
constexpr int kLanes = 4, kPanelVectors = 4,
              kTileRows = 5;  // 20 of 32: inputs take a register each
#else
constexpr int kLanes = 4, kPanelVectors = 2, kTileRows = 4;  // 8 of 16: products need their own
#endif
constexpr int kPanel = kLanes * kPanelVectors;

// A stripe of a recurrent state: wide enough that no sum waits for its last term, and narrow enough
// that 128 keys of it stay in L1.
#ifdef FL_NEON
constexpr int kStripeVectors = 4;
#else
constexpr int kStripeVectors = 2;
#endif

#ifdef FL_AVX512BF16
constexpr bool kHasPairDot = true;
#else
constexpr bool kHasPairDot = false;
#endif

// Whether integer products beat widening the weights, for each size of weight.
#if defined(FL_SCALAR) || defined(FL_NEON)
constexpr bool kHasShortDot = false;
#else
constexpr bool kHasShortDot = true;
#endif
#if defined(FL_AVX512BF16) || defined(FL_NEONDOT)
constexpr bool kHasWideByteDot = true;  // its sums have 32 bits, not 16
#else
constexpr bool kHasWideByteDot = false;
#endif
constexpr bool kHasByteDot = kHasShortDot || kHasWideByteDot;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using ShortPairs = int16_t __attribute__((vector_size(kLanes * 4)));
using WrappingPairs = uint16_t __attribute__((vector_size(kLanes * 4)));

// Has the value computed here, into a register. Left alone, GCC reorders a tile and spills its
// sums.
template <class Vector>
FL_INLINE void pin([[maybe_unused]] Vector& x) {
#if defined(FL_NEON)
  asm volatile("" : "+w"(x));
#elif defined(__x86_64__) && !defined(FL_EMULATE)
  asm volatile("" : "+v"(x));
#endif
}

// a * b + c
FL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(FL_EMULATE)
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#elif defined(FL_SCALAR)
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

FL_INLINE Shorts extend_signs(const void* bytes) {
#if defined(FL_PORTABLE) || defined(FL_NEON)
  Bytes narrow;
  __builtin_memcpy(&narrow, bytes, sizeof narrow);
  return __builtin_convertvector(narrow, Shorts);
#elif defined(FL_AVX2)
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(static_cast<const __m128i*>(bytes)));
#endif
}

// c + the dot product of each lane's two 16-bit integers in a and b.
FL_INLINE Ints short_dot(Words a, Words b, Ints c) {
#if defined(FL_PORTABLE) || defined(FL_NEON)
  return c + ((Ints)a >> 16) * ((Ints)b >> 16) + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
#elif defined(FL_AVX2)
  return c + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(FL_AVX512)
  return c + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  return (Ints)_mm512_dpwssd_epi32((__m512i)c, (__m512i)a, (__m512i)b);
#endif
}

// c + the dot product of each lane's four codes, from 0 to 15, with its four signed bytes.
// Unless kHasWideByteDot, a lane holds two 16-bit sums, which wrap around.
FL_INLINE Ints byte_dot(Words codes, Words x, Ints c) {
#if defined(FL_NEONDOT)
  return vdotq_s32(c, (int8x16_t)codes, (int8x16_t)x);
#elif defined(FL_PORTABLE) || defined(FL_NEON)
  const ShortPairs low =
      (ShortPairs)(codes & 0x00ff00ff) * ((ShortPairs)(x << 8 & 0xff00ff00) >> 8);
  const ShortPairs pairs = low + ((ShortPairs)codes >> 8) * ((ShortPairs)x >> 8);
  if (kHasWideByteDot) return short_dot((Words)pairs, Words{} + 0x00010001, c);
  return (Ints)((WrappingPairs)c + (WrappingPairs)pairs);
#elif defined(FL_AVX2)
  return (Ints)((WrappingPairs)c + (WrappingPairs)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
#elif defined(FL_AVX512)
  return (Ints)((WrappingPairs)c + (WrappingPairs)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x));
#else
  return (Ints)_mm512_dpbusd_epi32((__m512i)c, (__m512i)codes, (__m512i)x);
#endif
}

// A bit for each lane where a comparison held.
FL_INLINE unsigned lanes_set(Ints held) {
#if defined(FL_PORTABLE) || defined(FL_NEON)
  unsigned bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= held[i] & 1 << i;
  return bits;
#elif defined(FL_AVX2)
  return _mm256_movemask_ps((__m256)held);
#else
  return _mm512_movepi32_mask((__m512i)held);
#endif
}

// Stores each lane in a narrower integer type that it fits.
template <class T>
FL_INLINE void store_narrowed(T* to, Ints x) {
#if defined(FL_AVX2) && !defined(FL_PORTABLE)
  // GCC would take this one apart lane by lane.
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  const __m128i narrow = sizeof(T) == 1 ? _mm_packs_epi16(shorts, shorts) : shorts;
#else
  typedef T Narrow __attribute__((vector_size(kLanes * sizeof(T))));
  const Narrow narrow = __builtin_convertvector(x, Narrow);
#endif
  __builtin_memcpy(to, &narrow, kLanes * sizeof(T));
}

}  // namespace
}  // namespace fl
