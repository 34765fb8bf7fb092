"""LIBSVM index bases, query ids and label variants."""

import numpy as np
import pandas as pd
import pytest
from helpers import load_in_source_order
from sklearn.datasets import dump_svmlight_file

import bochner
from bochner import BochnerError

X = np.random.default_rng(0).integers(1, 9, (60, 3))
y = (X[:, 0] > 4).astype(int)


@pytest.mark.parametrize("zero_based", [False, True])
def test_another_index_base_is_refused_or_shifted(zero_based, cli):
    dump_svmlight_file(X, y, "train.svm", zero_based=zero_based)
    dump_svmlight_file(X, y, "other.svm", zero_based=not zero_based)
    offset = -1 if zero_based else 1
    model = bochner.LSSVMClassifier(n_basis=16, gamma=0.1, alpha=0.1).fit(bochner.ingest("train.svm", "s").train)
    model.save("m.model")
    for command in [
        ("predict", "m.model", "other.svm", "--out", "p.csv"),
        ("evaluate", "m.model", "other.svm"),
        ("ingest", "other.svm", "s", "--append"),
        ("ingest", "train.svm", "t", "--test", "other.svm"),
    ]:
        assert f"--index-offset={offset}" in cli(*command).error
    assert "is zero-based" in cli("ingest", "train.svm", "other.svm", "t").error
    assert cli("predict", "m.model", "other.svm", "--out", "p.csv", f"--index-offset={offset}").exit_code == 0
    assert pd.read_csv("p.csv").prediction.tolist() == model.predict(X).tolist()
    data = bochner.ingest("train.svm", "t", test="other.svm", index_offset=offset)
    np.testing.assert_array_equal(load_in_source_order(data.test)[0], X)


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        ("0 0:1 2:2\n1 1:3\n", "1 1:5\n", [[0, 5, 0]]),
        ("0 1:1 3:2\n1 2:3\n", "1 2:5 4:1\n", [[0, 5, 0]]),
        ("0 1:1 2:2\n1 2:3\n", "1 0:9 1:5\n0 2:1\n1 1:1\n", [[5, 0], [0, 1], [1, 0]]),
    ],
)
def test_sparse_files_may_lack_or_add_indices(train, test, expected, tmp_path):
    (tmp_path / "train").write_text(train)
    (tmp_path / "test").write_text(test)
    data = bochner.ingest(tmp_path / "train", tmp_path / "s", test=tmp_path / "test")
    assert load_in_source_order(data.test)[0].tolist() == expected


def test_qid_is_a_group_that_prediction_does_not_need(cli):
    qid = np.arange(60) // 3
    dump_svmlight_file(np.column_stack([qid + 1, X]), y, "train.svm", query_id=qid)
    dump_svmlight_file(np.column_stack([qid + 1, X]), y, "plain.svm")
    data = bochner.ingest("train.svm", "s")
    train_queries, test_queries = (set(load_in_source_order(split)[0][:, 0]) for split in (data.train, data.test))
    assert test_queries and not train_queries & test_queries
    assert data.schema.names == ["f0", "f1", "f2", "f3"]
    model = bochner.LSSVMClassifier(n_basis=16, gamma=0.1, alpha=0.1)
    model.fit(data.train).save("store.model")
    model.fit(np.column_stack([qid + 1, X]), y).save("array.model")
    for name, source in [("store.model", "plain.svm"), ("array.model", "train.svm")]:
        assert cli("predict", name, source, "--out", "p.csv", "--overwrite", "--json").json["rows"] == 60
        assert cli("evaluate", name, source).exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,2 1:1 2:1", "line 2: '1,2' is a list of labels"),
        (" 1:1 2:1", "line 2: '1:1' is not a label"),
        ("1:0.5 1:1 2:1", "line 2: '1:0.5' is not a label"),
        ("1 1:1 2:1 1:3", "line 2: index 1 occurs more than once"),
        ("1 1:1 2:1 3:1 4:5:6 7", "line 2: '4:5:6' is not INDEX:VALUE"),
    ],
)
def test_unsupported_rows_are_located(line, message, tmp_path):
    (tmp_path / "a.txt").write_text(f"0 1:1 2:1\n{line}\n")
    with pytest.raises(BochnerError, match=message):
        bochner.ingest(tmp_path / "a.txt", tmp_path / "s")
