// How activations, weights and the cache lie in memory. Python owns all of it, and sizes it in
// firstlight/footprints/cpu.py.
#pragma once

#include "numbers.h"

namespace fl {

constexpr int kPageTokens = 32;
// Value rows are padded to the widest vector, so that one cache layout serves every set.
constexpr int kValueAlign = 16;

// Work is cut into tasks no larger than these, which bounds each thread's scratch.
constexpr int kBlockRows = 96;      // sixteen register tiles share each fetch of a weight
constexpr int kBlockColumns = 256;  // the block's sums take 96 KiB of L2
constexpr int kBlockDepth = 512;    // its inputs take 192 KiB more
constexpr int kAttentionRows = 48;  // eight register tiles share each fetch of a page
// Keys are cut at multiples of this, never by batch or thread count, which fixes the roundings.
constexpr int kSegmentKeys = 256;

// One row of float32 for each token in the step.
struct Rows {
  float* data;
  int capacity, width;
  size_t stride;
};

// The right-hand side of a product is stored so that a SIMD lane owns a column: [depth][column],
// except that bfloat16 keeps pairs along the depth together, as the dot-product instruction wants.
template <class T>
constexpr int kRun = 1;
template <>
inline constexpr int kRun<BFloat16> = 2;

template <class T>
static constexpr size_t lane_index(int depth, int column, int columns) {
  return (size_t(depth / kRun<T>) * columns + column) * kRun<T> + depth % kRun<T>;
}

// A weight matrix: consecutive panels of `panel` output columns, each laid out as above.
struct Matrix {
  void* data;
  DType dtype;
  int columns, depth, panel;
};

template <class T>
static constexpr size_t panel_size(const Matrix& m) {
  return size_t(round_up(m.depth, kRun<T>)) * m.panel;
}

// Where a column starts. Its element `k` is `lane_index(k, 0, m.panel)` further on.
template <class T>
static inline T* column_start(const Matrix& m, int column) {
  return static_cast<T*>(m.data) + column / m.panel * panel_size<T>(m) + column % m.panel * kRun<T>;
}

// One layer's share of the paged cache. In each block a head has a page of keys (a column is a
// token) and then a page of values (a column is a dimension).
struct Cache {
  char* data;
  size_t block_stride;
  DType dtype;
  int heads, head_dim;
};

static constexpr size_t head_size(const Cache& c) {
  return size_t(kPageTokens) * (c.head_dim + round_up(c.head_dim, kValueAlign));
}

template <class T>
static inline T* key_page(const Cache& c, int block, int head) {
  // Rotating by the block keeps one head's pages from all landing in the same CPU cache sets.
  const int place = (head + block) % c.heads;
  return reinterpret_cast<T*>(c.data + block * c.block_stride) + place * head_size(c);
}

template <class T>
static inline T* value_page(const Cache& c, int block, int head) {
  return key_page<T>(c, block, head) + kPageTokens * c.head_dim;
}

}  // namespace fl
