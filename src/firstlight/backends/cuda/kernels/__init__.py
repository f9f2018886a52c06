"""The Triton kernels. Arithmetic is in float32, and an address that can pass 2^31 in int64."""
