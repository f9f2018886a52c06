// Loops that do nothing but arithmetic, or nothing but read: the ceilings that benchmarks quote.
#pragma once

#include "vector.h"

namespace fl {
namespace {

double exercise_arithmetic(int rounds) {
  constexpr int kSums = kTileRows * kPanelVectors;
  volatile float opaque = 0.f;
  const Floats x = splat(opaque);
  Floats sums[kSums];
  FL_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = splat(opaque);
  for (int round = 0; round < rounds; ++round) {
    FL_UNROLL for (int i = 0; i < kSums; ++i) {
      sums[i] = kHasPairDot ? pair_dot((Words)x, (Words)x, sums[i]) : multiply_add(x, x, sums[i]);
    }
  }
  FL_UNROLL for (int i = 0; i < kSums; ++i) opaque = sum_lanes(sums[i]);
  return double(rounds) * kSums * kLanes * (kHasPairDot ? 4 : 2);
}

float exercise_memory(const float* x, size_t n) {
  constexpr int kStreams = 4;  // one stream alone does not keep enough reads in flight
  const size_t length = n / kStreams / kLanes * kLanes;
  Words seen{};
  for (size_t i = 0; i < length; i += kLanes) {
    FL_UNROLL for (int s = 0; s < kStreams; ++s) seen |= load<Words>(x + s * length + i);
  }
  return sum_lanes((Floats)seen);
}

}  // namespace
}  // namespace fl
