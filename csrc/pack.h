// Moves stored weights into the layout that the kernels read.
#pragma once

#include "device.h"

namespace fl {

// Some rows of a stored [output, input] tensor. Strides are in bytes; nothing need be aligned.
struct Source {
  const char* data;
  DType dtype;
  int rows;
  ptrdiff_t row_stride, element_stride;
};

// Source row r becomes output `first + r`. With two `interleaved` tensors, they take turns in the
// matrix a vector at a time, and this one is `turn`.
struct Placement {
  int first, interleaved, turn;
};

// Returns how many finite values were too large for the matrix's type.
size_t pack(Device& device, const Source& source, const Matrix& matrix, Placement placement);

}  // namespace fl
