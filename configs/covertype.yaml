# UCI Covertype with default settings.  bochner run configs/covertype.yaml --source PATH/covtype.data.gz
store: runs/covertype/data.zarr
ingest:
  source: covtype.data.gz
  target: last
train:
  - model: lssvm
    out: runs/covertype/lssvm.model
  - model: hybrid
    out: runs/covertype/hybrid.model
