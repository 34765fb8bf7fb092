"""The `export_onnx` method that classifiers and regressors share."""

import json
from importlib.util import find_spec
from typing import Any

from sklearn.utils.validation import check_is_fitted

from bochner.docstrings import document
from bochner.errors import BochnerError, format_names
from bochner.files import check_writable, open_atomic_file
from bochner.types import Location

_OUTPUT_NAMES = ("prediction", "probabilities", "quantiles")


@document(path="str or path: A path or an fsspec URL.")
def export_onnx(self: Any, path: Location, overwrite: bool = False) -> None:
    """Write an ONNX graph that takes the raw columns, one input each. It needs the `onnx` extra."""
    check_is_fitted(self)
    if find_spec("onnx") is None:
        raise BochnerError("Exporting needs the onnx library. Install Bochner with its `onnx` extra.")
    from bochner.export.encoding import add_encoding
    from bochner.export.graph import Graph
    from bochner.export.scores import add_scores

    check_writable(path, overwrite)
    schema = self.preprocessor_.schema
    if reserved := [name for name in schema.names if name in _OUTPUT_NAMES]:
        raise BochnerError(
            f"An ONNX input cannot share the name of an output. Rename {format_names(reserved)}, and refit."
        )
    encoded = add_encoding(graph := Graph(), self.preprocessor_, self.dtype_)
    self.add_onnx_outputs(add_scores(encoded, self.preprocessor_.column_count, self.score_model))
    metadata = {
        "targets": schema.targets,
        "classes": schema.classes,
        "dates": [column.name for column in schema.features if column.kind == "date"],
    }
    graph.outputs.sort(key=lambda output: _OUTPUT_NAMES.index(output.name))
    model = graph.build_model(type(self).__name__, {name: json.dumps(value) for name, value in metadata.items()})
    with open_atomic_file(path, overwrite) as file:
        file.write(model.SerializeToString())
