// The gated delta net and the state space, the same arithmetic for a prompt and for a single new token.
//
// A lane owns one column of a head's state and adds its terms in order of key, and a saved state is
// the running one, unrounded. So no bit depends on where a chunk ends or on who has which columns.
#pragma once

#include "rowwise.h"

namespace fl {
namespace {

constexpr int kStripe = kStripeVectors * kLanes;
static_assert(kStateColumns % kStripe == 0);

FL_INLINE void copy_rows(const float* from, int from_stride, float* to, int to_stride, int rows,
                         int width) {
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < width; c += kLanes) {
      store_first(to + r * to_stride + c, load_first(from + r * from_stride + c, width - c),
                  width - c);
    }
  }
}

// A step's rows lie too far apart for the hardware to foresee the next.
FL_INLINE void fetch(const float* x, int n) {
  for (int i = 0; i < n; i += 64 / sizeof(float)) __builtin_prefetch(x + i);
}

template <bool kIsDilated>
void filter_head(const DeltaNet& op, const RecurrentChunk& chunk, FilteredHead head,
                 Scratch scratch) {
  const int dilation = kIsDilated ? op.dilation : 1;
  constexpr float kLengthEps = 1e-6f;  // as the models were trained
  const int all = channels(op.state), ages = op.state.taps - 1, last_tap = ages / dilation;
  const int width = head.width, stride = round_up(width, kLanes);
  const auto saved = [&](int slot) { return filter_inputs(op.state, slot, 0) + head.channel; };
  const float* taps = op.filter + head.channel;
  float* const latest = take<float>(scratch, ages * stride);
  __builtin_memset(latest, 0, ages * stride * sizeof(float));
  if (chunk.state >= 0) copy_rows(saved(chunk.state), all, latest, stride, ages, width);

  const Save* save = chunk.saves;
  for (int t = 0;; ++t) {
    for (; save < chunk.saves_end && save->count == t; ++save) {
      copy_rows(latest, stride, saved(save->slot), all, ages, width);
    }
    if (t == chunk.count) return;
    float* const x = row_of(op.qkvz, chunk.first_row + t) + head.column;
    if (t + 2 < chunk.count) fetch(x + 2 * op.qkvz.stride, width);
    for (int c = 0; c < width; c += kLanes) {
      const auto weights = [&](int tap) { return load_first(taps + tap * all + c, width - c); };
      int tap = last_tap;
      Floats input = load_first(x + c, width - c), sum = input * weights(tap);
      for (int age = ages - 1; age >= 0; --age) {
        const Floats older = load(latest + age * stride + c);
        store(latest + age * stride + c, input);
        input = older;
        if (!kIsDilated || age == (tap - 1) * dilation) {
          sum = multiply_add(input, weights(--tap), sum);
        }
      }
      if (op.filter_bias) sum += load_first(op.filter_bias + head.channel + c, width - c);
      store_first(x + c, sum, width - c);
    }
    // A loop of its own is short enough for several exponentials to be in flight.
    for (int c = 0; op.activates && c < width; c += kLanes) {
      store_first(x + c, silu(load_first(x + c, width - c)), width - c);
    }
    if (head.length == 0.f) continue;
    const float scale = head.length / __builtin_sqrtf(sum_of_squares(x, width, 0.f) + kLengthEps);
    for (int c = 0; c < width; ++c) x[c] *= scale;
  }
}

void filter(const DeltaNet& op, const RecurrentChunk& chunk, FilteredHead head, Scratch scratch) {
  (op.dilation > 1 ? filter_head<true> : filter_head<false>)(op, chunk, head, scratch);
}

// One number for each column of a stripe.
struct Across {
  Floats v[kStripeVectors];
};

// S'k, which a chunk's first token has nobody to compute for it.
FL_INLINE Across recall(const float* stripe, const float* key, int keys) {
  Across sum{};
  for (int k = 0; k < keys; ++k) {
  FL_UNROLL for (int v = 0; v < kStripeVectors; ++v) {
      sum.v[v] = multiply_add(load(stripe + k * kStripe + v * kLanes), splat(key[k]), sum.v[v]);
    }
  }
  return sum;
}

// One token's pass over a stripe: S = decay * S + key change'. It returns S'query. On the way it
// recalls for the next token or, if there is none, fetches the next stripe: `next` is the one or
// the other. A state space recalls nothing.
template <bool kIsLast, bool kRecalls>
FL_INLINE Across advance(const float* from, float* to, int keys, const float* key,
                         const float* query, float decay, Across change, const float* next,
                         Across& recalled) {
  Across out{}, sum{};
#pragma GCC unroll 2
  for (size_t k = 0; k < size_t(keys); ++k) {
    const Floats own_key = splat(key[k]), own_query = splat(query[k]);
    const Floats next_key = kRecalls ? splat(next[k]) : Floats{};
    if constexpr (kIsLast) fetch(next + k * kStripe, kStripe);
    FL_UNROLL for (int v = 0; v < kStripeVectors; ++v) {
      const size_t at = k * kStripe + v * kLanes;
      const Floats s = multiply_add(own_key, change.v[v], load(from + at) * decay);
      store(to + at, s);
      out.v[v] = multiply_add(s, own_query, out.v[v]);
      if constexpr (kRecalls) sum.v[v] = multiply_add(s, next_key, sum.v[v]);
    }
  }
  recalled = sum;
  return out;
}

// Takes one stripe through all of a chunk's tokens. It stays in L1, in `tile`, but is read straight
// from its slot and written straight to those that save it, unless it is too narrow for that.
template <bool kRecalls>
void recur_stripe(const DeltaNet& op, const RecurrentChunk& chunk, int head, DeltaHead at,
                  int first, float* tile) {
  const int keys = op.state.key_dim, width = lesser(kStripe, op.state.value_dim - first);
  const auto saved = [&](int slot) { return state_matrix(op.state, slot, head) + first * keys; };
  const auto inputs = [&](int t) { return row_of(op.qkvz, chunk.first_row + t); };
  const bool is_whole = width == kStripe;
  const float* const begun = chunk.state < 0 ? tile : saved(chunk.state);
  const float* stripe = is_whole ? begun : tile;
  if (stripe == tile) __builtin_memset(tile, 0, keys * kStripe * sizeof(float));
  if (stripe != begun) copy_rows(begun, width, tile, kStripe, keys, width);

  Across recalled = kRecalls && chunk.count ? recall(stripe, inputs(0) + at.key, keys) : Across{};
  const Save* save = chunk.saves;
  for (int t = 0;; ++t) {
    for (; save < chunk.saves_end && save->count == t; ++save) {
      float* const to = saved(save->slot);
      if (to != stripe) copy_rows(stripe, kStripe, to, width, keys, width);
    }
    if (t == chunk.count) return;
    const float *x = inputs(t), *ba = row_of(op.ba, chunk.first_row + t);
    float* const out = row_of(op.out, chunk.first_row + t) + head * op.state.value_dim + first;
    if (t + 2 < chunk.count) {
      fetch(inputs(t + 2) + at.query, keys), fetch(inputs(t + 2) + at.key, keys);
      fetch(inputs(t + 2) + at.value + first, width), fetch(out + 2 * op.out.stride, width);
    }
    const float decay = ba[at.decay];
    Across change;
    FL_UNROLL for (int v = 0; v < kStripeVectors; ++v) {
      const Floats value = load_first(x + at.value + first + v * kLanes, width - v * kLanes);
      change.v[v] = (value - recalled.v[v] * decay) * ba[at.rate];
    }
    const bool is_saved = is_whole && save < chunk.saves_end && save->count == t + 1;
    float* const to = is_saved ? saved(save->slot) : tile;
    const float *key = x + at.key, *query = x + at.query;
    const Across y =
        t + 1 < chunk.count
            ? advance<false, kRecalls>(stripe, to, keys, key, query, decay, change,
                                       inputs(t + 1) + at.key, recalled)
            : advance<true, false>(stripe, to, keys, key, query, decay, change,
                                   begun + keys * width, recalled);
    stripe = to;
    FL_UNROLL for (int v = 0; v < kStripeVectors; ++v) {
      store_first(out + v * kLanes, y.v[v], width - v * kLanes);
    }
  }
}

void recur(const DeltaNet& op, const RecurrentChunk& chunk, int head, DeltaHead at, Range columns,
           Scratch scratch) {
  float* const tile = take<float>(scratch, op.state.key_dim * kStripe);
  for (int first = columns.begin; first < columns.end; first += kStripe) {
    (op.recalls ? recur_stripe<true> : recur_stripe<false>)(op, chunk, head, at, first, tile);
  }
}

}  // namespace
}  // namespace fl
