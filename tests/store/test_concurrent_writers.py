"""Two writers of one store: on local disk, and on a SeaweedFS server on loopback."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import numpy as np
import pandas as pd
import pytest

import bochner
from bochner.files import register_commit_hook
from bochner.store.transaction import StoreBusyError

ROW_COUNT = 200


def generate_batch(index):
    """Rows whose targets identify their batch."""
    return pd.DataFrame(
        {"x": np.random.default_rng(index).normal(size=ROW_COUNT), "y": np.full(ROW_COUNT, index + 0.5)}
    )


def count_rows_by_batch(store):
    dataset = bochner.open_dataset(store)
    dataset.verify()
    return pd.Series(dataset.all.y.compute().astype(int)).value_counts().to_dict()


@pytest.fixture
def s3(s3_bucket):
    return fsspec.filesystem("s3", use_listings_cache=False)


def test_simultaneous_s3_appends_keep_every_reported_row(s3):
    store, expected = "s3://data/appended.zarr", {0: ROW_COUNT}
    bochner.ingest(generate_batch(0), store, target="y", task="regression")

    def append_batch(index, barrier):
        """With `barrier`, both writers have passed every check when they write the manifest."""

        def wait_at_commit(path):
            if barrier and path == "data/appended.zarr":
                barrier.wait(60)

        with suppress(StoreBusyError), register_commit_hook(wait_at_commit):
            bochner.ingest(generate_batch(index), store, append=True)
            return index

    for pair in range(20 if os.environ.get("BOCHNER_LONG") else 2):
        barrier = threading.Barrier(2) if pair % 2 else None
        with ThreadPoolExecutor(2) as pool:
            committed = list(filter(None, pool.map(append_batch, [2 * pair + 1, 2 * pair + 2], [barrier] * 2)))
        assert len(committed) == 1 if barrier else committed
        expected |= dict.fromkeys(committed, ROW_COUNT)
        assert count_rows_by_batch(store) == expected
    segment_names = {path.split("/")[3] for path in s3.find("data/appended.zarr/segments")}
    assert len(segment_names - {"zarr.json"}) == len(expected)


def test_the_next_s3_commit_removes_the_files_of_a_killed_writer(s3):
    bochner.ingest(generate_batch(0), store := "s3://data/killed.zarr", target="y", task="regression")
    leftovers = [
        "data/killed.zarr/segments/0123456789ab/train/X/c.0.0",
        "data/killed.zarr/scratch/0123456789ab/piece-0",
    ]
    s3.pipe(dict.fromkeys(leftovers, b"partial"))
    bochner.ingest(generate_batch(1), store, append=True)
    assert not any(map(s3.exists, leftovers))
    assert count_rows_by_batch(store) == {0: ROW_COUNT, 1: ROW_COUNT}


def test_a_symbolic_link_shares_the_lock_of_its_store(tmp_path):
    bochner.ingest(generate_batch(0), store := tmp_path / "store.zarr", target="y", task="regression")
    (link := tmp_path / "link.zarr").symlink_to(store)
    errors = []

    def append_through_link(path):
        if path == str(store):
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(bochner.ingest, generate_batch(2), link, append=True).exception())

    with register_commit_hook(append_through_link):
        bochner.ingest(generate_batch(1), store, append=True)
    assert [type(error) for error in errors] == [StoreBusyError]
    bochner.ingest(generate_batch(3), link, append=True)
    assert count_rows_by_batch(store) == {0: ROW_COUNT, 1: ROW_COUNT, 3: ROW_COUNT}
