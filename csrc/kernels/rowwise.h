// Passes over one row of floats.
#pragma once

#include "vector.h"

namespace fl {
namespace {

FL_INLINE float sum_of_squares(const float* x, int n, float mean) {
  Floats sum{};
  each_vector(x, n, mean, [&](Floats v, int) { sum = multiply_add(v - mean, v - mean, sum); });
  return sum_lanes(sum);
}

float squares(const float* x, int n) { return sum_of_squares(x, n, 0.f); }

void norm(Norm op, const float* x, int width, float* out) {
  Floats total{};
  if (op.bias) each_vector(x, width, 0.f, [&](Floats v, int) { total += v; });
  const float mean = op.bias ? sum_lanes(total) / float(width) : 0.f;
  const float scale = 1.f / __builtin_sqrtf(sum_of_squares(x, width, mean) / float(width) + op.eps);
  for (int i = 0; i < width; ++i) {
    float y = (x[i] - mean) * scale * (op.weight ? op.offset + op.weight[i] : 1.f);
    if (op.bias) y += op.bias[i];
    out[i] = op.add ? out[i] + y : y;
  }
}

void times_silu(float* x, const float* gates, int width) {
  combine(x, gates, width, [](Floats v, Floats gate) { return v * silu(gate); });
}

void clamp(const float* x, int n, float low, float high, Activation activation, float* out) {
  const auto apply = [&](auto activate) {
    // Each comparison is false for a NaN, which so survives.
    combine(out, x, n, [&](Floats, Floats v) {
      v = v < low ? splat(low) : v;
      return activate(v > high ? splat(high) : v);
    });
  };
  if (activation == Activation::gelu) return apply([](Floats v) { return gelu(v); });
  if (activation == Activation::gelu_tanh) return apply([](Floats v) { return gelu_tanh(v); });
  apply([](Floats v) { return v; });
}

bool all_finite(const float* x, int n) {
  Words poison{};  // v - v is zero unless v is infinite or NaN
  each_vector(x, n, 0.f, [&](Floats v, int) { poison |= (Words)(v - v); });
  return sum_lanes((Floats)poison) == 0.f;
}

float maximum(const float* x, int n) {
  Floats best = splat(-kInfinity);
  each_vector(x, n, -kInfinity, [&](Floats v, int) { best = larger(v, best); });
  return max_lanes(best);
}

// Writes whole vectors, so `out` needs room for n rounded up to one.
float exponentiate(const float* x, int n, float shift, float scale, float* out) {
  // Summing in blocks keeps a long row's small terms from vanishing beside a large total.
  constexpr int kBlock = 1024;
  double total = 0;
  for (int first = 0; first < n; first += kBlock) {
    Floats sum{};
    each_vector(x + first, lesser(kBlock, n - first), -kInfinity, [&](Floats v, int i) {
      const Floats e = exponential((v - shift) * scale);
      store(out + first + i, e);
      sum += e;
    });
    total += sum_lanes(sum);
  }
  return float(total);
}

int count_from(const float* x, int n, float floor) {
  Ints count{};
  each_vector(x, n, __builtin_nanf(""), [&](Floats v, int) { count -= v >= floor; });
  int total = 0;
  for (int i = 0; i < kLanes; ++i) total += count[i];
  return total;
}

float sum_from(const float* x, int n, float floor) {
  constexpr int kSums = 4;  // or each addition would wait for the last
  const auto kept = [&](Floats v) { return v >= floor ? v : Floats{}; };
  Floats sums[kSums] = {};
  int i = 0;
  for (; i + kSums * kLanes <= n; i += kSums * kLanes) {
  FL_UNROLL for (int s = 0; s < kSums; ++s) sums[s] += kept(load(x + i + s * kLanes));
  }
  each_vector(x + i, n - i, 0.f, [&](Floats v, int) { sums[0] += kept(v); });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

int copy_between(const float* x, int n, float low, float high, float* out) {
  int count = 0;
  each_vector(x, n, -1.f, [&](Floats v, int at) {
    for (unsigned lanes = lanes_set((v >= low) & (v <= high)); lanes; lanes &= lanes - 1) {
      out[count++] = x[at + __builtin_ctz(lanes)];
    }
  });
  return count;
}

int find_from(const float* x, int n, float floor) {
  constexpr int kStride = 64;
  int i = 0;
  for (;; i += kStride) {
    if (i + kStride > n || maximum(x + i, kStride) >= floor) break;
  }
  while (i < n && !(x[i] >= floor)) ++i;
  return i;
}

}  // namespace
}  // namespace fl
