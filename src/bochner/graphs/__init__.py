"""Communities in large networks."""
