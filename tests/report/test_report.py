import base64
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import generate_rings, generate_waves
from sklearn import calibration, metrics

import bochner
from bochner import BochnerError, HybridClassifier, HybridRegressor, LSSVMClassifier
from bochner.report import plots

SPECIAL_CHARACTER_LABELS = ["<script>alert(1)</script>", "_$\\frac{$ 日本 & -->"]


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
            self.images.setdefault(dict(attributes)["alt"], []).append("".join(svg.itertext()))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def binary():
    X, y = bochner.susy_like(12_000)
    return LSSVMClassifier(n_basis=128).fit(X[:4000], y[:4000]), X[4000:], y[4000:]


def test_the_page_compares_models_and_keeps_users_text_as_text(cli, people):
    frame = people.rename(columns={"age": "<img src=x onerror=alert(1)>"})
    data = bochner.ingest(
        frame.assign(buys=np.where(frame.buys == "yes", *SPECIAL_CHARACTER_LABELS)), "s.zarr", target="buys"
    )
    HybridClassifier(layers=[(8, 16)], epochs=3).fit(data).save("<b>.model")
    bochner.tune(LSSVMClassifier(n_basis=32), data, trials=7, folds=1).save("lssvm.model")
    assert (
        cli("report", "<b>.model", "lssvm.model", "s.zarr", "--out", "r.html", "--signal-efficiency", 0.5).exit_code
        == 0
    )
    page = ReportParser("r.html")
    counts = {"ROC": 1, "Calibration": 1, "Confusion matrix": 2, "Training": 1, "Validation against the penalty": 2}
    assert {title: len(found) for title, found in page.images.items()} == counts | {
        "Importance": 2,
        "Partial dependence": 2,
        "t-SNE": 2,
        "Trials": 1,
    }
    assert not page.tags & {"script", "b", "link", "a"}
    assert all(
        text in page.text
        for text in [*SPECIAL_CHARACTER_LABELS, "<img src=x onerror=alert(1)>", "<b>.model", "rejection"]
    )
    assert SPECIAL_CHARACTER_LABELS[1] in page.images["t-SNE"][0]
    assert re.findall(r"(h\d|scores) \(", page.images["t-SNE"][0]) == ["h1", "h2", "scores"]
    assert f"{bochner.load('lssvm.model').score(data.test):.5g}" in page.text
    assert "already exists" in cli("report", "lssvm.model", "s.zarr", "--out", "r.html").error


def test_a_regression_page_has_residuals(people, tmp_path):
    data = bochner.ingest(people, tmp_path / "s", target="age", task="regression")
    bochner.write_report(HybridRegressor(layers=[(4, 8)], epochs=1).fit(data), data, tmp_path / "r.html", quick=True)
    assert list(ReportParser(tmp_path / "r.html").images) == [
        "Residuals",
        "Training",
        "Importance",
        "Partial dependence",
    ]


def test_the_plots_show_what_scikit_learn_computes(binary):
    model, X, y = binary
    p = model.predict_proba(X)[:, 1]
    cells = [float(text.get_text().replace(",", "")) for text in plots.confusion(model, X, y).axes[0].texts]
    assert cells == metrics.confusion_matrix(y, model.predict(X)).ravel().tolist()
    false, true = plots.roc(model, X, y).axes[0].lines[0].get_data()
    np.testing.assert_allclose(
        true[false > 0.01], np.interp(false, *metrics.roc_curve(y, p)[:2])[false > 0.01], atol=3e-3
    )
    came_true, stated = calibration.calibration_curve(y, p, n_bins=15)
    np.testing.assert_allclose(
        plots.calibration(model, X, y).axes[0].lines[0].get_data(), [stated, came_true], atol=1e-6
    )


def test_residuals_and_history_are_the_models_own():
    X, y = generate_waves(400)
    model = HybridRegressor(layers=[(4, 8)], epochs=3).fit(X, y)
    errors = plots.residuals(model, X, y).axes[0].collections[0].get_offsets()[:, 1]
    np.testing.assert_allclose(np.sort(errors), np.sort(y - model.predict(X)), atol=1e-5)
    assert list(plots.history(model).axes[0].lines[1].get_ydata()) == [e["validation_loss"] for e in model.history_]
    with pytest.raises(BochnerError, match="plot the residuals"):
        plots.roc(model, X, y)


def test_many_classes_share_the_last_row():
    X, y = generate_rings(2000, classes=40)
    labels = plots.confusion(LSSVMClassifier(n_basis=16, gamma=1, alpha=1).fit(X, y), X, y).axes[0].get_yticklabels()
    assert (len(labels), labels[-1].get_text()) == (30, "all others")


@pytest.mark.parametrize("efficiency", [0.1, 0.5, 0.95])
def test_background_rejection_follows_the_weighted_roc_curve(efficiency, binary):
    model, X, y = binary
    weight = np.random.default_rng(0).exponential(size=len(y))
    false, true, _ = metrics.roc_curve(y, model.decision_function(X), sample_weight=weight)
    found = model.evaluate(X, y, weight, signal_efficiency=efficiency)
    assert found["background_rejection"] == pytest.approx(1 - np.interp(efficiency, true, false), abs=5e-4)
    assert found["rejection_factor"] == pytest.approx(1 / (1 - found["background_rejection"]))
    with pytest.raises(BochnerError, match="at most 1"):
        model.evaluate(X, y, signal_efficiency=50)
