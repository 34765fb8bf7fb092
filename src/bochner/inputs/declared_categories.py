"""The `categorical_features` parameter, for frames, arrays and stores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from bochner.data.schema import Schema, find_name
from bochner.errors import BochnerError, format_suggestion
from bochner.types import is_lazy


def resolve_categorical_features(declared: Any, names: Sequence[str]) -> list[str]:
    """The names of the columns that `declared` selects by name, by index or as a mask."""
    items = [] if declared is None else np.asarray(declared, dtype=object).tolist()
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != len(names):
            raise BochnerError(
                f"The mask categorical_features has {len(items)} entries, but X has {len(names)} columns."
            )
        return [name for name, is_selected in zip(names, items, strict=True) if is_selected]
    found = []
    for item in items:
        if isinstance(item, str):
            if (name := find_name(item, names)) is None:
                raise BochnerError(
                    f"categorical_features names {item!r}, which X lacks. {format_suggestion(item, names)}"
                )
            found.append(name)
        elif -len(names) <= item < len(names):
            found.append(names[item])
        else:
            raise BochnerError(f"categorical_features has the index {item}, but X has {len(names)} columns.")
    return list(dict.fromkeys(found))


def check_stored_categories(schema: Schema, declared: Any) -> None:
    for name in resolve_categorical_features(declared, schema.names):
        if schema.features[schema.names.index(name)].kind != "category":
            raise BochnerError(
                f"The store does not hold {name!r} as categories. Ingest it with `categorical={name!r}`."
            )


def to_raw_frame(X: Any, fitted_schema: Schema | None) -> Any:
    """An array of raw columns as a frame with the model's names. One of another width is left as encoded columns."""
    import pandas as pd

    if sparse.issparse(X):
        raise BochnerError("categorical_features takes a dense array or a frame, not a sparse matrix.")
    X = X if hasattr(X, "ndim") else np.array(X, dtype=object)
    if X.ndim != 2 or (fitted_schema and X.shape[1] != len(fitted_schema.features)):
        return X
    names = fitted_schema.names if fitted_schema else None
    if not is_lazy(X):
        return pd.DataFrame(np.asarray(X), columns=names).infer_objects()
    import dask.array as da
    import dask.dataframe as dd

    return dd.from_dask_array(da.asarray(X).rechunk({1: -1}), columns=names)
