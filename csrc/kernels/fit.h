// Chooses the integer grid for one group of weights.
#pragma once

#include "rowwise.h"

namespace fl {
namespace {

struct Grid {
  float scale, zero;
};

FL_INLINE Floats nearest_codes(Floats x, float inverse, float zero, float top) {
  const Floats exact = multiply_add(x, splat(inverse), splat(zero));
  return smaller(larger(exact, Floats{}), splat(top)) + kRounder - kRounder;
}

// Sixteen levels are so few that clipping an extreme often pays. This tries grids a little narrower
// and wider than the range, refits each by least squares, and keeps the one with the least error.
Grid search(const float* x, int n, float low, float high) {
  constexpr float kTop = 15, kOverhangs[] = {-0.4f, 0.f, 0.4f, 0.8f, 1.3f};
  Floats total{};
  for (int i = 0; i < n; i += kLanes) total += load(x + i);
  const float mean = sum_lanes(total) / float(n);
  Grid best{(high - low) / kTop, -low * kTop / (high - low)};
  float most_explained = 0;
  for (float overhang : kOverhangs) {
    const float inverse = (kTop + overhang) / (high - low);
    // The overhang falls at the top, at both ends, or at the bottom.
    for (int side = 0; side < (overhang == 0 ? 1 : 3); ++side) {
      const float zero = -low * inverse - overhang * float(side) / 2;
      Floats codes{}, squares{}, products{};
      for (int i = 0; i < n; i += kLanes) {
        const Floats value = load(x + i), code = nearest_codes(value, inverse, zero, kTop);
        codes += code;
        squares = multiply_add(code, code, squares);
        products = multiply_add(code, value, products);
      }
      const float code_sum = sum_lanes(codes), code_mean = code_sum / float(n);
      const float covariance = sum_lanes(products) - code_sum * mean;
      const float scale = covariance / (sum_lanes(squares) - code_sum * code_mean);
      if (scale * covariance > most_explained && scale < kInfinity) {
        most_explained = scale * covariance;
        best = {scale, code_mean - mean / scale};
      }
    }
  }
  return best;
}

// n is a multiple of the widest vector.
void fit_group(const float* x, int n, int bits, uint8_t* codes, float* scale, float* zero) {
  Floats lows{}, highs{};
  for (int i = 0; i < n; i += kLanes) {
    lows = smaller(load(x + i), lows), highs = larger(load(x + i), highs);
  }
  const float low = -max_lanes(-lows), high = max_lanes(highs), top = float((1 << bits) - 1);
  Grid grid{1, 0};
  if (!all_finite(x, n)) {
    grid.scale = __builtin_nanf("");  // a damaged weight must still show in the output
  } else if (high - low > 1e-30f) {
    // One step to spare, because rounding the zero moves the grid by up to half of one.
    const float step = (high - low) / (top - 1);
    grid = bits == 4 ? search(x, n, low, high) : Grid{step, 0.5f - low / step};
  }
  *scale = grid.scale;
  *zero = nearest_codes(splat(grid.zero), 1 / zero_step(bits), 0, kZeroMask)[0] * zero_step(bits);
  for (int i = 0; i < n; i += kLanes) {
    // Less 128, so that a code fits a signed byte on its way through.
    const Floats code = nearest_codes(load(x + i), 1 / *scale, *zero, top) - 128.f;
    store_narrowed(reinterpret_cast<int8_t*>(codes + i), __builtin_convertvector(code, Ints));
  }
  for (int i = 0; i < n; ++i) codes[i] ^= 0x80;
}

}  // namespace
}  // namespace fl
