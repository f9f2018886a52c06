"""The SIMD kernels of csrc/, on memory that is laid out here. It needs no torch."""
