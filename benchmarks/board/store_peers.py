"""Peers that start from a store. They run on Dask's threads, or on the active client's workers."""

from functools import partial

import numpy as np

from board import peers


def open_training_arrays(data, target="label", split="stratified"):
    import zarr

    root = zarr.open_group(data.ensure_store(target, split), mode="r")
    (group,) = root.attrs["bochner"]["splits"]["train"]
    return {name: array for name, array in root[f"segments/{group}"].arrays() if name[0] in "Xy"}


def prepare_read(target, split, data):
    """Bring the rows into the client's memory, where the in-memory peers start."""
    import dask
    import dask.array as da

    arrays = open_training_arrays(data, target, split).values()
    if dask.config.get("scheduler", None) == "dask.distributed":
        return lambda: dask.compute(*map(da.from_zarr, arrays))
    return lambda: [array[:] for array in arrays]


def _read_sparse_chunk(arrays, column_count, index):
    from scipy import sparse

    values, columns = (arrays[name][index : index + 1][0] for name in ("X_values", "X_columns"))
    starts = np.append(0, np.cumsum(arrays["X_counts"].blocks[index])).astype(np.int32)
    entries = np.frombuffer(values, "<f4"), np.frombuffer(columns, "<i4"), starts
    return sparse.csr_array(entries, (len(starts) - 1, column_count))


def build_lazy_features(data):
    """A Dask array with a block for each chunk."""
    import dask
    import dask.array as da

    if "X" in (arrays := open_training_arrays(data)):
        return da.from_zarr(arrays["X"])
    read_chunk, column_count = dask.delayed(partial(_read_sparse_chunk, arrays, data.shape[1])), data.shape[1]
    sizes = da.from_zarr(arrays["X_counts"]).chunks[0]
    return da.concatenate([da.from_delayed(read_chunk(k), (size, column_count), "f") for k, size in enumerate(sizes)])


def _prepare_map_blocks(function, data):
    import dask
    from threadpoolctl import threadpool_limits

    blocks = build_lazy_features(data).to_delayed().ravel()

    def apply_to_blocks():
        apply = dask.delayed(function)
        with threadpool_limits(1):
            return np.concatenate(dask.compute(*map(apply, blocks)))

    return apply_to_blocks


def prepare_blockwise_inference(name, method, data):
    return _prepare_map_blocks(getattr(peers.load_pickle(data, name), method), data)


def _predict_with_pytorch(spec, X):
    import network_peers
    import torch

    torch.set_num_threads(1)
    return network_peers.build_pytorch_predictor(spec)(X if isinstance(X, np.ndarray) else X.toarray())


def prepare_blockwise_pytorch(name, data):
    return _prepare_map_blocks(partial(_predict_with_pytorch, peers.load_pickle(data, name)), data)


def prepare_dask_gram(data):
    import lssvm_peers

    X, labels = build_lazy_features(data), open_training_arrays(data)["y"]
    if data.is_sparse:
        X = X.map_blocks(lambda block: block.toarray(), meta=np.empty((0, 0), np.float32))

    def fit_model():
        Y = peers.encode_signs(labels[:], data)
        return lssvm_peers.fit_dask_gram(X, Y, data.gamma, peers.ALPHA, peers.BASIS_SIZE)

    return fit_model
