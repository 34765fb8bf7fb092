"""The file format of stores, models and checkpoints."""
