# UCI SUSY, or any part of it, with default settings.  bochner run configs/susy.yaml --source PATH/SUSY.csv.gz
store: runs/susy/data.zarr
ingest:
  source: SUSY.csv.gz
  target: first
train:
  - model: lssvm
    out: runs/susy/lssvm.model
  - model: hybrid
    out: runs/susy/hybrid.model
