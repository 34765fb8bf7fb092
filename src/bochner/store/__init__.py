"""The Zarr store: its manifest, chunks and transactions."""
