"""Public data sets, from their files as downloaded. The counts are those their publishers give."""

import os

import numpy as np
import pandas as pd
import pytest

import bochner

TARGET_LAST, TARGET_FIRST = "--target last", "--target first"
TABLES = [
    (f"large/susy_sample.csv.gz {TARGET_FIRST}", 10_998, 18, [5551, 5447]),
    (f"large/higgs_train_10k.csv.gz --test large/higgs_test_5k.csv.gz {TARGET_FIRST}", 15_000, 28, [7020, 7980]),
    ("classification/australian.dat", 690, 14, [383, 307]),
    ("classification/balance.dat", 625, 4, [49, 288, 288]),
    ("classification/monk-2.dat", 432, 6, [204, 228]),
    ("classification/titanic.dat", 2201, 3, [1490, 711]),
    ("classification/pima.dat", 768, 8, [500, 268]),
    ("classification/sonar.arff", 208, 60, [111, 97]),
    (f"classification/spambase.data.gz {TARGET_LAST}", 4601, 57, [2788, 1813]),
    (f"classification/spambase_keel.csv.gz {TARGET_LAST}", 4597, 57, [2785, 1812]),
    (
        "classification/madelon_train.data.gz --labels classification/madelon_train.labels "
        "--test classification/madelon_valid.data.gz --test-labels classification/madelon_valid.labels",
        *(2600, 500, [1300, 1300]),
    ),
    ("classification/usps.h5", 9298, 256, [1553, 1269, 929, 824, 852, 716, 834, 792, 708, 821]),
    (f"classification/mfeat-pix.csv.gz {TARGET_LAST}", 2000, 240, [200] * 10),
    (f"classification/mfeat-fac.csv.gz {TARGET_LAST}", 2000, 216, [200] * 10),
    (f"classification/CNAE-9.data.gz {TARGET_FIRST}", 1080, 856, [120] * 9),
    (f"classification/magic04.data.gz {TARGET_LAST}", 19_020, 10, [12_332, 6688]),
    (f"classification/adult.data.gz --test classification/adult.test.gz {TARGET_LAST}", 48_842, 14, [37_155, 11_687]),
    (f"classification/adult.test.gz {TARGET_LAST}", 16_281, 14, [12_435, 3846]),
    ("classification/a9a.libsvm.gz --test classification/a9a.t.libsvm.gz", 48_841, 122, [37_154, 11_687]),
    ("regression/california_housing.csv.gz --target median_house_value", 20_640, 9, None),
    ("regression/CASP.csv.gz --target RMSD", 45_730, 9, None),
    (f"regression/kin40k.csv.gz {TARGET_LAST}", 40_000, 8, None),
    (f"regression/airfoil_self_noise.dat {TARGET_LAST}", 1503, 5, None),
]


@pytest.mark.parametrize(("arguments", "rows", "features", "classes"), TABLES, ids=[t[0].split()[0] for t in TABLES])
def test_every_table_ingests_as_it_is(arguments, rows, features, classes, cli, real_data):
    source, *options = (real_data / word if "/" in word else word for word in arguments.split())
    info = cli("ingest", source, "s", *options, "--json").json
    assert (info["rows"], info["features"], info["task"] == "regression") == (rows, features, classes is None)
    if classes:
        assert np.unique(bochner.open_dataset("s").all.y.compute(), return_counts=True)[1].tolist() == classes


@pytest.mark.skipif(not os.environ.get("BOCHNER_LONG"), reason="part of make long-test")
def test_covertype_with_default_settings(real_data, tmp_path):
    data = bochner.ingest(real_data / "large/covtype.data.gz", tmp_path / "s", target="last")
    assert (len(data.train), len(data.test), len(data.schema.features)) == (464_810, 116_202, 54)
    assert np.bincount(data.all.y.compute())[1:].tolist() == [211_840, 283_301, 35_754, 2747, 9493, 17_367, 20_510]
    assert bochner.LSSVMClassifier().fit(data.train).score(data.test) >= 0.80
    assert bochner.HybridClassifier(epochs=6).fit(data.train).score(data.test) >= 0.95


@pytest.mark.parametrize("model", [bochner.LSSVMClassifier(), bochner.HybridClassifier()])
def test_the_susy_sample_with_default_settings(model, real_data, tmp_path):
    data = bochner.ingest(real_data / "large/susy_sample.csv.gz", tmp_path / "s", target="first")
    assert model.fit(data.train).score(data.test) >= 0.78


def test_class_sorted_magic_trains_as_well_as_a_shuffled_copy(real_data, tmp_path):
    frame = pd.read_csv(real_data / "classification/magic04.data.gz", header=None)
    test, ordered = frame[::4], frame.drop(frame.index[::4])
    scores = []
    for name, rows in [("sorted", ordered), ("shuffled", ordered.sample(frac=1, random_state=0))]:
        data = bochner.ingest(rows, tmp_path / name, target="last", test_fraction=0, chunk_rows=100)
        scores.append(
            bochner.HybridClassifier(epochs=8, n_members=1).fit(data.train).score(test.iloc[:, :-1], test[10])
        )
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert min(scores) > 0.86
