"""The estimators that learn from targets."""

from bochner.models.classifier import Classifier
from bochner.models.regressor import Regressor

SupervisedEstimator = Classifier | Regressor
