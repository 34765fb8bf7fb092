"""Eigenproblems, and the methods that are built on them."""
