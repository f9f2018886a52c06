#include "quantize.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "isa.h"

namespace fl {
namespace {

constexpr int kTaskRows = 16;

void read_row(const Source& source, int row, float* to) {
  with_type(source.dtype, [&](auto value) {
    const auto read = [&](ptrdiff_t stride) {
      const char* from = source.data + row * source.row_stride;
      for (int k = 0, end = source.depth; k < end; ++k) {
        decltype(value) stored;
        std::memcpy(&stored, from + k * stride, sizeof stored);
        to[k] = widen(stored);
      }
    };
    // With a constant stride the compiler uses vectors.
    source.element_stride == sizeof value ? read(sizeof value) : read(source.element_stride);
  });
}

void fit_float8(const float* x, int n, uint8_t* codes, float* scale) {
  float largest = 0;
  for (int i = 0; i < n; ++i) largest = std::max(largest, std::fabs(x[i]));
  *scale = largest > 1e-30f ? largest / 448 : 1;
  for (int i = 0; i < n; ++i) {
    Float8 code;
    narrow(x[i] / *scale, code);
    codes[i] = code.bits;
  }
}

}  // namespace

void quantize(const Source& source, int bits, int group, int threads, Quantized out) {
  const Kernels& kernels = *supported_kernels().front().second;
  const int depth = source.depth, groups = ceil_div(depth, group);
  const size_t row_bytes = bits == 4 ? ceil_div(depth, 2) : depth;
  const int tasks = ceil_div(source.rows, kTaskRows);
  Pool(std::min(threads, tasks)).run(tasks, [&](int task, int) {
    // Groups are filled up to whole vectors with zeros, which any group's range includes anyway.
    const int padded = round_up(group, kValueAlign);
    std::vector<float> x(size_t(groups) * group), spare(padded);
    std::vector<uint8_t> codes(x.size() + padded - group);
    const Range rows = even_piece(source.rows, tasks, task);
    for (int row = rows.begin; row < rows.end; ++row) {
      read_row(source, row, x.data());
      for (int g = 0; g < groups; ++g) {
        const size_t at = size_t(row) * groups + g;
        if (bits) {
          const float* from = &x[g * group];
          if (padded > group) from = std::copy_n(from, group, spare.data()) - group;
          kernels.fit_group(from, padded, bits, &codes[g * group], out.scales + at, out.zeros + at);
        } else {
          fit_float8(&x[g * group], group, &codes[g * group], out.scales + at);
        }
      }
      uint8_t* const to = out.codes + row * row_bytes;
      const uint8_t* from = codes.data();
      if (bits == 4) {
        for (size_t i = 0, end = row_bytes; i < end; ++i)
          to[i] = from[2 * i] | from[2 * i + 1] << 4;
      } else {
        std::copy_n(from, row_bytes, to);
      }
    }
  });
}

}  // namespace fl
