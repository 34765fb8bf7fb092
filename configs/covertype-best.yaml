# The most accurate Covertype network, with settings chosen on validation rows.
#   bochner run configs/covertype-best.yaml --source PATH/covtype.data.gz
store: runs/covertype-best/data.zarr
ingest:
  source: covtype.data.gz
  target: last
train:
  - model: hybrid
    out: runs/covertype-best/hybrid.model
    params:
      layers: [[128, 256], [128, 256], [128, 256], [128, 256]]
      column_frequencies: 6
      weight_decay: 0.08
      epochs: 40
      validation_fraction: 0
