"""Attributions to input columns, and the summary of the training rows that they are relative to."""
