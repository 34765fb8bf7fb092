"""The outputs of an exported model, from its scores."""

import numpy as np

from bochner.export.graph import Tensor, concatenate_columns
from bochner.preprocessing.target_scale import TargetScale
from bochner.serialization.file_format import CALIBRATION_KNOTS, MAX_LOG_SCORE
from bochner.solvers.lssvm.calibration import ProbabilityCalibrator
from bochner.stats.thresholds import DecisionRule
from bochner.types import Array


def to_class_scores(scores: Tensor) -> Tensor:
    """A column for each of two classes that share one score."""
    return concatenate_columns([scores * -1, scores])


def add_probabilities(scores: Tensor, class_count: int, calibrator: ProbabilityCalibrator | None) -> Tensor:
    if calibrator is None:
        probabilities = scores.apply("Softmax", axis=1)
    else:
        logits = scores * calibrator.slopes[0]
        for knot, change in zip(CALIBRATION_KNOTS, np.diff(calibrator.slopes), strict=True):
            logits += (scores - knot).apply("Max", 0) * change
        probabilities = logits.apply("Softmax", axis=1) * (1 - calibrator.floor) + calibrator.floor / class_count
    scores.graph.add_output("probabilities", probabilities, (class_count,))
    return probabilities


def add_labels(scores: Tensor, probabilities: Tensor | None, rule: DecisionRule, labels: Array) -> None:
    labels = labels if labels.dtype.kind in "biuf" else np.array([str(label) for label in labels], object)
    if rule.threshold is None or probabilities is None:
        codes = scores.apply("ArgMax", dtype=np.int64, axis=1, keepdims=0)
    else:
        codes = probabilities.take_columns(rule.positive_index).compare("GreaterOrEqual", rule.threshold)
        labels = labels if rule.positive_index else labels[::-1]
    scores.graph.add_output("prediction", codes.look_up(labels), ())


def add_predicted_values(scores: Tensor, scale: TargetScale, is_flat: bool) -> None:
    graph = scores.graph
    if scale.quantiles:
        scores = scores.sort_rows(len(scale.quantiles))
        graph.add_output("quantiles", scores * scale.scale + scale.center, (len(scale.quantiles),))
        scores = scores.take_columns([scale.median_index])
    elif scale.power:
        scores = scores.clip(-MAX_LOG_SCORE, MAX_LOG_SCORE).apply("Exp")
    values = scores * scale.scale + scale.center
    graph.add_output(
        "prediction", values.take_columns(0) if is_flat else values, () if is_flat else (len(scale.scale),)
    )
