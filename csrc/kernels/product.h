// The register tile behind every product: weights, attention scores and attention values.
//
// A lane owns one output and adds its terms in order of depth, so an output's bits do not depend on
// the tile's shape, on its neighbours, or on where a caller pauses and resumes the sum.
#pragma once

#include <type_traits>

#include "vector.h"

namespace fl {
namespace {

template <class W>
constexpr bool kUsesPairDot = kHasPairDot && std::is_same_v<W, BFloat16>;

// The type of the left-hand side that goes with stored type W.
template <class W>
using Input = std::conditional_t<kUsesPairDot<W>, BFloat16, float>;

// Converts whole vectors, so both rows need room for n rounded up to one.
FL_INLINE void convert(const float* from, int n, BFloat16* to) {
  for (int i = 0; i < n; i += kLanes) {
    const Floats x = load(from + i);
    const Words rounded = ((Words)x + 0x7fff + ((Words)x >> 16 & 1)) >> 16;
    store(to + i, __builtin_convertvector(x == x ? rounded : Words{} + 0x7fc0, Shorts));
  }
}

// How far a tile's prefetches lead its reads. On Zen 3, twice this is slower, and so is none.
constexpr int kLeadBytes = 64 * kPanel;

template <class W>
struct Product {
  const Input<W>* x;
  size_t x_stride;
  const W* w;
  size_t w_step;        // from one run of the depth to the next
  size_t panel_stride;  // from one panel of columns to the next
  int depth;
  float* out;
  size_t out_stride;
  bool resume;  // add to what `out` holds
  // Memory that the caller needs next. A tile asks for `ahead_step` bytes of it with each run.
  const char* ahead;
  size_t ahead_step;
};

template <class W>
FL_INLINE Floats load_weights(const W* w, int position_in_run) {
  if constexpr (std::is_same_v<W, BFloat16>) {
    return (Floats)(position_in_run ? load<Words>(w) & 0xffff0000u : load<Words>(w) << 16);
  } else if constexpr (std::is_same_v<W, Float16>) {
    return widen_halves(load<Shorts>(w));
  } else {
    return load(w);
  }
}

template <class W, int kRows, int kVectors>
__attribute__((noinline)) void tile(const Product<W>& p, int row, int vector) {
  constexpr int kVectorsInLine = 64 / (kLanes * kRun<W> * sizeof(W));
  const auto offset = [stride = p.panel_stride](int v) {
    return v / kPanelVectors * stride + v % kPanelVectors * kLanes * kRun<W>;
  };
  const size_t depth = p.depth, w_step = p.w_step, out_stride = p.out_stride;
  const size_t ahead_step = p.ahead_step;
  const Input<W>* x[kRows];
  FL_UNROLL for (int r = 0; r < kRows; ++r) {
    x[r] = p.x + (row + r) * p.x_stride;
    asm("" : "+r"(x[r]));  // one pointer a row, not one for each address that the loop reads
  }
  const W* w = p.w + offset(vector);
  const char* ahead = p.ahead;
  float* const out = p.out + row * out_stride + vector * kLanes;

  Floats sums[kRows][kVectors];
  FL_UNROLL for (int r = 0; r < kRows; ++r) {
    FL_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = p.resume ? load(out + r * out_stride + v * kLanes) : Floats{};
    }
  }
  for (size_t run = 0; run < depth; run += kRun<W>, w += w_step) {
    __builtin_prefetch(ahead, 0, 2);
    ahead += ahead_step;
    FL_UNROLL for (int v = 0; v < kVectors; v += lesser(kPanelVectors, kVectorsInLine)) {
      __builtin_prefetch(reinterpret_cast<const char*>(w + offset(v)) + kLeadBytes);
    }
    if constexpr (kUsesPairDot<W>) {
      Words columns[kVectors];
      FL_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load<Words>(w + offset(v));
      FL_UNROLL for (int r = 0; r < kRows; ++r) {
        const Words input = load<uint32_t>(x[r] + run) + Words{};
        FL_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = pair_dot(input, columns[v], sums[r][v]);
          pin(sums[r][v]);
        }
      }
    } else {
      FL_UNROLL for (int k = 0; k < kRun<W>; ++k) {
        // Loading a pair again is free; keeping it would push sums out of the registers.
        asm volatile("" ::: "memory");
        Floats columns[kVectors];
        FL_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load_weights(w + offset(v), k);
        FL_UNROLL for (int r = 0; r < kRows; ++r) {
          const Floats input = splat(x[r][run + k]);
          FL_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = multiply_add(input, columns[v], sums[r][v]);
            pin(sums[r][v]);
          }
        }
      }
    }
  }
  FL_UNROLL for (int r = 0; r < kRows; ++r) {
    FL_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(out + r * out_stride + v * kLanes, sums[r][v]);
    }
  }
}

// Few rows leave registers free, and need more columns in flight to hide the adder's latency.
constexpr int widest_tile(int rows) { return rows <= 2 ? 4 : kPanelVectors; }

// Covers vectors [first, end) with the widest tiles that fit.
template <class W, int kRows, int kVectors = widest_tile(kRows)>
FL_INLINE void tile_across(const Product<W>& p, int row, int first, int end) {
  for (; first + kVectors <= end; first += kVectors) tile<W, kRows, kVectors>(p, row, first);
  if constexpr (kVectors > 1) tile_across<W, kRows, kVectors / 2>(p, row, first, end);
}

template <class W, int kRows = kTileRows>
FL_INLINE void tile_rows(const Product<W>& p, int row, int rows, int vectors) {
  if (rows == kRows) return tile_across<W, kRows>(p, row, 0, vectors);
  if constexpr (kRows > 1) tile_rows<W, kRows - 1>(p, row, rows, vectors);
}

// out[rows][vectors * kLanes] = x[rows][depth] · w, while fetching `ahead_bytes` at p.ahead.
template <class W>
void multiply(Product<W> p, int rows, int vectors, int ahead_bytes) {
  const int tiles = ceil_div(rows, kTileRows), runs = ceil_div(p.depth, kRun<W>);
  p.ahead_step = lesser(ceil_div(ahead_bytes, tiles * runs), 64);
  // Rows are shared evenly: a last tile of one row would take as long as one of four.
  for (int left = tiles, row = 0; left > 0; --left) {
    const int count = ceil_div(rows - row, left);
    tile_rows(p, row, count, vectors);
    row += count;
    p.ahead += p.ahead_step * runs;
  }
}

}  // namespace
}  // namespace fl
