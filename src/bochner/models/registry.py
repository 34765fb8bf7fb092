"""Finding a model class by name, and loading a saved model. Only the model in question is imported."""

from typing import Any

import bochner
from bochner.data.options import Task
from bochner.docstrings import document
from bochner.errors import BochnerError, format_suggestion
from bochner.serialization import archive
from bochner.types import Location

MODELS: dict[str, dict[Task | None, str]] = {  # None stands for any task, or none
    "lssvm": {"classification": "LSSVMClassifier", "regression": "LSSVMRegressor"},
    "hybrid": {"classification": "HybridClassifier", "regression": "HybridRegressor"},
    "mlp": {"classification": "MLPClassifier", "regression": "MLPRegressor"},
    "kpca": {None: "KernelPCA"},
    "ksc": {None: "KernelSpectralClustering"},
    "hierarchical-ksc": {None: "HierarchicalKSC"},
    "incremental-ksc": {None: "IncrementalKSC"},
    "semi-supervised-ksc": {"classification": "SemiSupervisedKSC"},
    "cca": {"regression": "KernelCCA"},
    "pls": {"regression": "KernelPLS"},
    "svd": {None: "KernelSVD"},
    "pmf": {None: "KernelPMF"},
    "deep-rkm": {"classification": "DeepRKMClassifier"},
    "forecast": {"regression": "Forecaster"},
}


def get_model_class(name: str, task: Task | None) -> Any:
    if name not in MODELS:
        raise BochnerError(f"There is no model {name!r}. {format_suggestion(name, MODELS)}")
    if (cls := MODELS[name].get(task) or MODELS[name].get(None)) is None:
        held = f"is for {task}, which {name} is not" if task else "has no target to learn. Ingest it with `target=...`"
        raise BochnerError(f"The store {held}.")
    return getattr(bochner, cls)


@document("estimator: The fitted model.", location="str or path: A path or an fsspec URL.")
def load(location: Location) -> Any:
    """Read a model that `save` or `bochner train` wrote. It needs no cluster, and runs no code from the file.

    Examples
    --------
    >>> bochner.LSSVMClassifier(n_basis=32).fit(*bochner.susy_like(300)).save("a.model")
    >>> bochner.load("a.model")
    LSSVMClassifier(n_basis=32)
    """
    return archive.load(location, "model")


def find_model_name(location: Location) -> str:
    """The name in `MODELS` of the saved model's kind."""
    class_name = archive.read_summary(location, "model")["model"]
    return next((name for name, classes in MODELS.items() if class_name in classes.values()), class_name)
