"""Compiled array kernels."""
