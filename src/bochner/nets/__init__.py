"""Layers, losses, optimisers and rounds of SGD."""
