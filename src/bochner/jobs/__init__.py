"""Job files, their run directories, and running them locally or on a cluster."""
