"""Plots of a fitted model, and the page that gathers them."""
