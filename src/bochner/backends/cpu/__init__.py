"""Numba loops and BLAS calls."""
