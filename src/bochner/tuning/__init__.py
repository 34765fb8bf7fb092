"""Choosing a model's parameters on its training rows."""
