// Loops that do nothing but arithmetic, or nothing but read: the ceilings that benchmarks quote.
#pragma once

#include "vector.h"

namespace fl {
namespace {

// `step` is one instruction's worth of `terms` multiply-adds in each lane.
template <class Sum, class Step>
double exercise(int rounds, int terms, Step step) {
  constexpr int kSums = kTileRows * kPanelVectors;
  volatile float opaque = 0.f;
  Words x = (Words)splat(opaque);
  Sum sums[kSums];
  FL_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = (Sum)splat(opaque);
  for (int round = 0; round < rounds; ++round) {
    FL_UNROLL for (int i = 0; i < kSums; ++i) {
      pin(x);  // or the same product would be computed only once
      sums[i] = step(x, sums[i]);
      pin(sums[i]);
    }
  }
  FL_UNROLL for (int i = 0; i < kSums; ++i) opaque = sum_lanes((Floats)sums[i]);
  return 2.0 * rounds * kSums * kLanes * terms;
}

double exercise_arithmetic(int bits, int rounds) {
  if (bits == 4 && kHasByteDot) {
    return exercise<Ints>(rounds, 4, [](Words x, Ints sum) { return byte_dot(x, x, sum); });
  }
  if (bits == 8 && kHasShortDot) {
    return exercise<Ints>(rounds, 2, [](Words x, Ints sum) { return short_dot(x, x, sum); });
  }
  return exercise<Floats>(rounds, kHasPairDot ? 2 : 1, [](Words x, Floats sum) {
    return kHasPairDot ? pair_dot(x, x, sum) : multiply_add((Floats)x, (Floats)x, sum);
  });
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
