"""Class metrics, thresholds and `scoring`, against scikit-learn."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics

import bochner
from bochner import BochnerError, HybridClassifier, HybridRegressor, LSSVMClassifier
from bochner.stats import ranking
from bochner.stats.metrics import ClassificationAccumulator
from bochner.stats.thresholds import DecisionRule, select_threshold

SMALL_NETWORK = {"layers": [(8, 16)], "epochs": 6}


def generate_rare_positives(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, 3))
    return X, np.where(rng.random(rows) < expit(1.5 * X[:, 0] - 3.5), "default", "paid")


def accumulate_in_chunks(rule, arrays, chunk_count):
    classes = tuple("abcd"[: arrays[1].shape[1]])
    chunks = zip(*(np.array_split(array, chunk_count) for array in arrays), strict=True)
    return reduce(
        ClassificationAccumulator.merge,
        (ClassificationAccumulator.from_predictions(classes, rule, *own) for own in chunks),
    )


@given(st.integers(1, 9), st.sampled_from([(2, DecisionRule()), (2, DecisionRule(0, 0.3)), (4, DecisionRule())]))
def test_class_metrics_equal_scikit_learns_for_any_chunking(chunk_count, case):
    (class_count, rule), rng = case, np.random.default_rng(0)
    y, weight = rng.integers(0, class_count, 300), rng.random(300)
    scores = (
        rng.integers(0, 40, (300, class_count)) / 8 + np.eye(class_count)[y]
        if class_count == 2
        else rng.random((300, 4))
    )
    probabilities = softmax(scores, axis=1)
    actual = accumulate_in_chunks(rule, (y, scores, probabilities, weight), chunk_count).compute_metrics()
    predicted = scores.argmax(axis=1) if rule.threshold is None else (probabilities[:, 0] < 0.3).astype(int)
    options = {"average": "binary", "pos_label": rule.positive_index} if class_count == 2 else {"average": "macro"}
    expected = metrics.precision_recall_fscore_support(y, predicted, sample_weight=weight, **options)[:3]
    np.testing.assert_allclose([actual["precision"], actual["recall"], actual["f1"]], expected)
    by_class = metrics.precision_recall_fscore_support(y, predicted, average=None, sample_weight=weight)
    np.testing.assert_allclose([list(own.values()) for own in actual["per_class"].values()], np.transpose(by_class))
    np.testing.assert_allclose(actual["confusion_matrix"], metrics.confusion_matrix(y, predicted, sample_weight=weight))
    ranked = (
        (y == rule.positive_index, probabilities[:, rule.positive_index].round(12))
        if class_count == 2
        else (np.eye(4)[y], probabilities)
    )
    assert actual["average_precision"] == pytest.approx(metrics.average_precision_score(*ranked, sample_weight=weight))
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(*ranked, sample_weight=weight))


@pytest.mark.parametrize("chunk_count", [1, 7])
def test_binned_scores_of_many_rows_give_nearly_the_exact_average_precision(chunk_count, monkeypatch):
    monkeypatch.setattr(ranking, "_MAX_EXACT_CELLS", 5000)
    rng = np.random.default_rng(0)
    y, weight = (rng.random(20_000) < 0.1).astype(int), rng.random(20_000)
    scores = rng.standard_normal((20_000, 2)) + np.eye(2)[y]
    total = accumulate_in_chunks(DecisionRule(), (y, scores, softmax(scores, axis=1), weight), chunk_count)
    expected = metrics.average_precision_score(y, scores[:, 1] - scores[:, 0], sample_weight=weight)
    assert isinstance(total.ranking, ranking.BinnedRanking)
    assert total.compute_metrics()["average_precision"] == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("name", ["f1", "accuracy", "balanced_accuracy", "matthews_corrcoef"])
def test_the_selected_threshold_is_the_best_of_all(name):
    rng = np.random.default_rng(0)
    p, weight = rng.random(200).round(1) * 0.9 + 0.05, rng.random(200)
    y, metric = rng.random(200) < p**2, getattr(metrics, name if name.startswith("m") else f"{name}_score")
    best = max(metric(y, p >= level, sample_weight=weight) for level in np.unique(p))
    assert metric(y, p >= select_threshold(name, p, y, weight), sample_weight=weight) == pytest.approx(best)


@pytest.mark.parametrize(
    "model", [LSSVMClassifier(n_basis=64), HybridClassifier(class_weight="balanced", **SMALL_NETWORK)]
)
def test_a_threshold_for_f1_improves_it_on_new_rows_and_is_saved(model, tmp_path):
    (X, y), (new, labels) = generate_rare_positives(8000, 0), generate_rare_positives(8000, 1)
    model.set_params(pos_label="default", threshold="f1").fit(X, y).save(tmp_path / "a.model")
    predicted = bochner.load(tmp_path / "a.model").predict(new)
    np.testing.assert_array_equal(predicted == "default", model.predict_proba(new)[:, 0] >= model.threshold_)
    selected = model.evaluate(new, labels)["f1"]
    assert selected == pytest.approx(metrics.f1_score(labels, predicted, pos_label="default"))
    assert selected > model.set_params(threshold=0.5).evaluate(new, labels)["f1"] + 0.03


def test_scoring_selects_the_epoch_with_the_best_score():
    (X, y), (new, labels) = generate_rare_positives(2000, 0), generate_rare_positives(500, 1)
    model = HybridClassifier(scoring="average_precision", pos_label="default", **SMALL_NETWORK)
    scores = [record["validation_score"] for record in model.fit(X, y, X_val=new, y_val=labels).history_]
    assert model.best_epoch_ == np.argmax(scores) + 1
    assert max(scores) == pytest.approx(
        metrics.average_precision_score(labels == "default", model.predict_proba(new)[:, 0])
    )
    regressor = HybridRegressor(scoring="neg_median_absolute_error", **SMALL_NETWORK)
    regressor.fit(X, 9 * X[:, 0] + 50, X_val=new, y_val=9 * new[:, 0] + 50)
    best = max(record["validation_score"] for record in regressor.history_)
    assert -best == pytest.approx(np.median(np.abs(regressor.predict(new) - 9 * new[:, 0] - 50)), abs=1e-4)


def test_tuning_compares_finalists_by_scoring_on_the_given_validation_rows():
    (X, y), (new, labels) = generate_rare_positives(500, 0), generate_rare_positives(300, 1)
    model = LSSVMClassifier(n_basis=16, gamma=0.1, alpha=1.0)
    tuned = bochner.tune(model, X, y, scoring="roc_auc", X_val=new, y_val=labels, trials=2, space={"n_basis": [2, 32]})
    expected = metrics.roc_auc_score(labels, model.fit(X, y).decision_function(new))
    assert (tuned.trials_[0]["score"], tuned.trials_[0]["loss"]) == pytest.approx((expected, -expected))


@pytest.mark.parametrize(
    ("parameters", "class_count", "message"),
    [
        ({"pos_label": "yes"}, 2, "pos_label='yes'` is not among the classes '0', '1'"),
        ({"pos_label": 1}, 3, "takes two classes"),
        ({"threshold": 0.3}, 3, "takes a model of two classes"),
        ({"threshold": 0.3, "loss": "hinge"}, 2, "that gives probabilities"),
        ({"threshold": 1.5}, 2, "threshold=1.5 is not valid"),
        ({"threshold": "f1", "validation_fraction": 0}, 2, "needs validation rows"),
        ({"scoring": "rocauc"}, 2, "Did you mean 'roc_auc'"),
        ({"scoring": "f1"}, 3, "scoring='f1' does not apply"),
    ],
)
def test_impossible_decision_parameters_are_named(parameters, class_count, message):
    with pytest.raises(BochnerError, match=message):
        HybridClassifier(**SMALL_NETWORK | parameters).fit(
            generate_rare_positives(400, 0)[0], np.arange(400) % class_count
        )
