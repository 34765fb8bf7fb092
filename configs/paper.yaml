# The recipe of Mehrkanoon and Suykens (2018), on Covertype: their widths, σ, penalty, plain SGD and stopping rule,
# and the stacked model built on a frozen first block. They state no rate, batch size or number of epochs.
store: runs/paper/data.zarr
ingest:
  source: covtype.data.gz
  target: last
train:
  - model: hybrid
    out: runs/paper/two-layer.model
    params: &recipe
      layers: [[300, 400]]
      sigma: 0.7
      optimizer: sgd
      schedule: constant
      learning_rate: 0.3
      batch_size: 128
      epochs: 30
      l2: 1e-4
      tol: 1e-3
      n_replicas: 1
  - model: hybrid
    out: runs/paper/stacked.model
    params:
      <<: *recipe
      layers: [[300, 400], [200, 100]]
      sigma: [0.7, 0.8]
      stacking: frozen
