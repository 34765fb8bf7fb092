"""Encoding and scaling blocks for the solvers."""
