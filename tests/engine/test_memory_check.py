"""What the memory check accepts finishes within the limit."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import bochner
from bochner import BochnerError

LIMIT_MEGABYTES = 900
TRAIN_AND_PRINT_PEAK = """
import sys, bochner
bochner.LSSVMClassifier(n_basis=int(sys.argv[2]), gamma=0.05, alpha=1).fit(bochner.open_dataset(sys.argv[1]).train)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.fixture(autouse=True)
def small_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(LIMIT_MEGABYTES))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")


def generate_classes(row_count, class_count):
    rng, labels = np.random.default_rng(0), np.arange(row_count) % class_count
    return rng.normal(size=(class_count, 4))[labels] + rng.normal(size=(row_count, 4)), labels


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("class_count", [2, 400])
def test_the_recommended_n_basis_stays_within_the_limit(class_count, tmp_path):
    X, y = generate_classes(6000, class_count)
    dataset = bochner.ingest(pd.DataFrame(X).add_prefix("x").assign(y=y), tmp_path / "store.zarr", target="y")
    with pytest.raises(BochnerError, match="The largest that fits") as refusal:
        bochner.LSSVMClassifier(n_basis=10**6, gamma=0.05, alpha=1).fit(dataset.train)
    n_basis = re.search(r"fits is n_basis=([\d,]+\d)", str(refusal.value))[1].replace(",", "")
    assert int(n_basis) > 1000

    peak_kilobytes = subprocess.check_output([sys.executable, "-c", TRAIN_AND_PRINT_PEAK, dataset.root, n_basis])
    assert int(peak_kilobytes) >> 10 < LIMIT_MEGABYTES


@pytest.mark.parametrize("model", [bochner.LSSVMClassifier(), bochner.HybridClassifier(batch_size=8192)], ids=repr)
def test_the_class_count_is_counted(model):
    model.check_size(30_000, 4, 2)
    with pytest.raises(BochnerError, match="No size fits with 4 inputs, 5,000 outputs"):
        model.fit(*generate_classes(30_000, 5000))


def test_one_hot_columns_are_counted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 250, (4000, 40))).add_prefix("x").astype("category")
    (model := bochner.LSSVMRegressor(n_basis=1024)).check_size(*frame.shape)
    with pytest.raises(BochnerError, match="GB of memory"):
        model.fit(frame, rng.normal(size=len(frame)))


def test_an_absurd_n_basis_is_refused():
    with pytest.raises(BochnerError, match="The largest that fits"):
        bochner.LSSVMClassifier(n_basis=10**23).fit(*generate_classes(100, 2))
