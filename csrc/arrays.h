// NumPy's arrays, as the extension borrows them.
#pragma once

#include <nanobind/ndarray.h>

#include "layout.h"

namespace nb = nanobind;

namespace fl {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using ByteRows = nb::ndarray<uint8_t, nb::ndim<2>, nb::device::cpu>;
using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;

inline Rows rows_of(const Buffer& b) {
  return {b.data(), int(b.shape(0)), int(b.shape(1)), size_t(b.stride(0))};
}

}  // namespace fl
