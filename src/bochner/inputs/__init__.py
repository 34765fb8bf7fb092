"""Arrays, frames and Dask collections as block collections."""
