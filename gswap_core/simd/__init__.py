"""Explicit SIMD vectors and math for numba kernels."""
