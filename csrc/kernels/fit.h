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

// Sixteen levels are so few that the grid's exact place matters. Zero and the weight furthest from
// it always get a level of their own: models depend on those two far more than squared error shows.
// That leaves the number of steps between them, and the one with the least error is kept.
Grid search(const float* x, int n, float low, float high) {
  constexpr float kTop = 15;
  const float extreme = high > -low ? high : -low;
  const float fitting = float(int(kTop * extreme / (high - low)));
  Grid best{extreme / fitting, 0};
  float least = kInfinity;
  for (float steps = fitting - 1; steps <= fitting + 2 && steps <= kTop; ++steps) {
    const Grid grid{extreme / steps, high > -low ? kTop - steps : steps};
    const float inverse = steps / extreme;
    Floats squares{};
    for (int i = 0; i < n; i += kLanes) {
      const Floats level = nearest_codes(load(x + i), inverse, grid.zero, kTop) - grid.zero;
      const Floats error = multiply_add(load(x + i), splat(inverse), -level);
      squares = multiply_add(error, error, squares);
    }
    const float error = sum_lanes(squares) / (steps * steps);
    if (error < least) least = error, best = grid;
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
    // One step to spare, because a whole zero moves the grid by up to that much.
    const float step = (high - low) / (top - 1);
    grid = bits == 4 ? search(x, n, low, high) : Grid{step, float(int(1 - low / step))};
  }
  *scale = grid.scale;
  *zero = grid.zero;
  for (int i = 0; i < n; i += kLanes) {
    // Less 128, so that a code fits a signed byte on its way through.
    const Floats code = nearest_codes(load(x + i), 1 / *scale, *zero, top) - 128.f;
    store_narrowed(reinterpret_cast<int8_t*>(codes + i), __builtin_convertvector(code, Ints));
  }
  for (int i = 0; i < n; ++i) codes[i] ^= 0x80;
}

}  // namespace
}  // namespace fl
