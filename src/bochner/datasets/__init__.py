"""Public and generated sample data."""
