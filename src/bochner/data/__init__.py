"""Schemas, blocks of rows, and the collection of blocks that models train on."""
