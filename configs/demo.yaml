# What `make demo` runs, on the rows that `bochner generate` writes. No model can pass about 80% on them.
store: runs/demo/generated.zarr
ingest:
  source: runs/demo/generated.csv
  target: first
train:
  - model: lssvm
    out: runs/demo/lssvm.model
  - model: hybrid
    out: runs/demo/hybrid.model
    params: {layers: [[300, 400]], epochs: 3}
