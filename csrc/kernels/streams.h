// Passes over one token's residual streams, and the scores of pooled keys.
#pragma once

#include "rowwise.h"

namespace fl {
namespace {

void mix_streams(const float* x, const float* gates, int streams, int width, float* out) {
  for (int c = 0; c < width; c += kLanes) {
    Floats sum{};
    for (int at = c; at < streams * width; at += width) {
      sum += times_sigmoid(load_first(x + at, width - c), load_first(gates + at, width - c));
    }
    store_first(out + c, sum * (1.f / float(streams)), width - c);
  }
}

void add_scaled(float* to, const float* x, float scale, int n) {
  combine(to, x, n, [&](Floats sum, Floats v) { return multiply_add(v, splat(scale), sum); });
}

float dot_product(const float* a, const float* b, int n) {
  Floats sum{};
  for (int i = 0; i < n; i += kLanes) {
    sum = multiply_add(load_first(a + i, n - i), load_first(b + i, n - i), sum);
  }
  return sum_lanes(sum);
}

// Four keys share each load of a query, and their sums do not wait for each other.
template <class T>
void score_pools(const PooledIndex& op, const PagedChunk& row, Range pools, float* scores,
                 Scratch scratch) {
  constexpr int kKeys = 4;
  const int dim = op.dim, stride = round_up(dim, kLanes);
  float* __restrict const keys = take<float>(scratch, kKeys * stride);
  __builtin_memset(keys, 0, kKeys * stride * sizeof(float));
  for (int first = pools.begin; first < pools.end; first += kKeys) {
    const int count = lesser(kKeys, pools.end - first);
    for (int k = 0; k < count; ++k) {
      const T* __restrict key = pooled_key<T>(op, row, first + k);
      for (int d = 0; d < dim; ++d) keys[k * stride + d] = widen(key[d]);
    }
    float totals[kKeys] = {};
    for (int h = 0; h < op.heads; ++h) {
      const float* query = row_of(op.qk, row.first_row) + h * dim;
      Floats sums[kKeys] = {};
      for (int d = 0; d < dim; d += kLanes) {
        const Floats own = load_first(query + d, dim - d);
        FL_UNROLL for (int k = 0; k < kKeys; ++k) {
          sums[k] = multiply_add(own, load(keys + k * stride + d), sums[k]);
        }
      }
      FL_UNROLL for (int k = 0; k < kKeys; ++k) {
        const float dot = sum_lanes(sums[k]);
        totals[k] += dot > 0.f ? dot : 0.f;
      }
    }
    for (int k = 0; k < count; ++k) scores[first + k] = totals[k];
  }
}

void pool_scores(const PooledIndex& op, const PagedChunk& row, Range pools, float* scores,
                 Scratch scratch) {
  with_type(op.cache.dtype,
            [&](auto t) { score_pools<decltype(t)>(op, row, pools, scores, scratch); });
}

}  // namespace
}  // namespace fl
