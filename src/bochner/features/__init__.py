"""Kernels and feature maps, from arrays to arrays."""
