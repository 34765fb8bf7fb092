"""Sums over rows that can be merged."""
