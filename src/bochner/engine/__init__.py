"""One blockwise map and one tree-reduce, inline, on threads or on a cluster."""
