#include "pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace fl {
namespace {

constexpr int kTaskRows = 64;    // whole panels, so that threads share few cache lines
constexpr int kTaskDepth = 128;  // what these rows write stays in L1 until its lines are full

template <class From, class To>
size_t copy_run(const char* from, ptrdiff_t stride, Range depth, To* column, int panel) {
  int k = depth.begin;
  if constexpr (std::is_same_v<From, To>) {
    if (stride == sizeof(From)) {
      for (; k + kRun<To> <= depth.end; k += kRun<To>) {
        std::memcpy(column + size_t(k) * panel, from + k * sizeof(From), kRun<To> * sizeof(To));
      }
    }
  }
  size_t overflows = 0;
  for (; k < depth.end; ++k) {
    From value;
    std::memcpy(&value, from + k * stride, sizeof value);
    To& to = column[lane_index<To>(k, 0, panel)];
    narrow(widen(value), to);
    overflows += std::isinf(widen(to)) && !std::isinf(widen(value));
  }
  return overflows;
}

}  // namespace

size_t pack(Device& device, const Source& source, const Matrix& matrix, Placement placement) {
  const int lanes = device.kernels.lanes;
  const auto column_of = [&](int row) {
    const int output = placement.first + row;
    return (output / lanes * placement.interleaved + placement.turn) * lanes + output % lanes;
  };
  if (placement.first < 0 || column_of(source.rows - 1) >= matrix.columns) {
    throw std::out_of_range("rows to pack lie outside the matrix");
  }
  std::atomic<size_t> overflows{0};
  with_type(source.dtype, [&](auto from) {
    with_type(matrix.dtype, [&](auto to) {
      using To = decltype(to);
      device.run(ceil_div(source.rows, kTaskRows), [&](int task, Scratch) {
        const int first = task * kTaskRows, rows = std::min(kTaskRows, source.rows - first);
        To* columns[kTaskRows];
        for (int r = 0; r < rows; ++r) columns[r] = column_start<To>(matrix, column_of(first + r));
        size_t count = 0;
        for (int k = 0; k < matrix.depth; k += kTaskDepth) {
          const Range depth{k, std::min(matrix.depth, k + kTaskDepth)};
          for (int r = 0; r < rows; ++r) {
            count += copy_run<decltype(from)>(source.data + (first + r) * source.row_stride,
                                              source.element_stride, depth, columns[r],
                                              matrix.panel);
          }
        }
        overflows += count;
      });
    });
  });
  return overflows;
}

}  // namespace fl
