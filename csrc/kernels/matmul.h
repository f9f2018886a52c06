// One block of activations times a packed weight matrix.
#pragma once

#include "product.h"

namespace fl {
namespace {

// A panel's slice of this depth stays in L1 while every row of the block passes over it.
constexpr int kSliceDepth = kPanel > 32 ? kBlockDepth / 2 : kBlockDepth;

void finish_block(const Matmul& op, Range rows, Range columns, const float* sums, size_t stride) {
  const bool gated = op.finish == Finish::gate;
  const int end = lesser(columns.end, round_up(op.out.width, kLanes) * (gated ? 2 : 1));
  for (int row = rows.begin; row < rows.end; ++row, sums += stride) {
    float* out = op.out.data + row * op.out.stride;
    const auto y = [&](int column) {
      const Floats sum = load(sums + column - columns.begin);
      return (op.bias ? sum + load(op.bias + column) : sum) * op.scale;
    };
    for (int c = columns.begin; c < end; c += gated ? 2 * kLanes : kLanes) {
      if (gated) {
        store(out + c / 2, silu(y(c)) * y(c + kLanes));
      } else {
        store(out + c, op.finish == Finish::add ? load(out + c) + y(c) : y(c));
      }
    }
  }
}

template <class W>
void matmul_block(const Matmul& op, Range rows, Range columns, Scratch scratch) {
  const int count = rows.end - rows.begin, width = columns.end - columns.begin;
  const int depth = round_up(op.weight.depth, kRun<W>);
  // A single tile of rows reuses no weight, so it streams them in slices as long as staging allows.
  const bool streams = count <= kTileRows;
  const int slice = streams ? kSliceDepth * (kBlockRows / count) : kSliceDepth;
  const int stripe = streams ? width : kPanel;

  Product<W> p{};
  p.w_step = kPanel * kRun<W>;
  p.panel_stride = panel_size<W>(op.weight);
  p.out_stride = width;
  float* const sums = take<float>(scratch, size_t(count) * width);
  BFloat16* const staged = take<BFloat16>(scratch, kBlockRows * (kBlockDepth + 32));
  const auto weights = [&](int column, int k) {
    return column_start<W>(op.weight, columns.begin + column) + size_t(k) * kPanel;
  };

  for (int k = 0; k < depth; k += slice) {
    p.depth = lesser(slice, depth - k);
    p.resume = k > 0;
    const float* x = op.x.data + rows.begin * op.x.stride + k;
    if constexpr (kUsesPairDot<W>) {
      p.x = staged;
      p.x_stride = slice + 32;
      for (int r = 0; r < count; ++r) convert(x + r * op.x.stride, p.depth, staged + r * p.x_stride);
    } else {
      p.x = x;
      p.x_stride = op.x.stride;
    }
    for (int c = 0; c < width; c += stripe) {
      p.w = weights(c, k);
      p.out = sums + c;
      // The hardware cannot foresee the jump to the next slice.
      const bool more_columns = c + stripe < width;
      const int next_k = more_columns || k + slice >= depth ? k : k + slice;
      p.ahead = reinterpret_cast<const char*>(weights(more_columns ? c + stripe : 0, next_k));
      const int ahead_bytes = lesser(slice, depth - next_k) * kPanel * int(sizeof(W));
      multiply(p, count, stripe / kLanes, streams ? 0 : ahead_bytes);
    }
  }
  finish_block(op, rows, columns, sums, width);
}

void matmul(const Matmul& op, Range rows, Range columns, Scratch scratch) {
  with_type(op.weight.dtype,
            [&](auto w) { matmul_block<decltype(w)>(op, rows, columns, scratch); });
}

}  // namespace
}  // namespace fl
