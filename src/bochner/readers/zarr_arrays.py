"""The arrays of a Zarr store that another program wrote."""

import base64
import struct
from functools import partial
from typing import Any

import zarr

from bochner.errors import BochnerError
from bochner.files import get_zarr_store
from bochner.readers.locations import InputFile
from bochner.readers.variables import CF_ATTRIBUTES, Variable


def open_zarr(file: InputFile) -> dict[str, Variable]:
    node = zarr.open(get_zarr_store(file.filesystem, file.path), mode="r")
    if "bochner" in node.attrs:
        raise BochnerError(f"{file.label} is already a Bochner store.")
    members = node.members(max_depth=None) if isinstance(node, zarr.Group) else [("", node)]
    return {path: _describe_array(file, array) for path, array in sorted(members) if isinstance(array, zarr.Array)}


def _describe_array(file: InputFile, array: Any) -> Variable:
    attributes = {name: array.attrs[name] for name in CF_ATTRIBUTES if array.attrs.get(name) is not None}
    dimensions = array.attrs.get("_ARRAY_DIMENSIONS")
    if dimensions is not None and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)  # where xarray keeps it in format 2
    if isinstance(fill_value := attributes.get("_FillValue"), str) and array.dtype.kind == "f":
        is_base64 = len(fill_value) == 12 and fill_value.endswith("=")  # as xarray writes a float in format 3
        attributes["_FillValue"] = struct.unpack("<d", base64.b64decode(fill_value)) if is_base64 else float(fill_value)
    dimensions = dimensions or getattr(array.metadata, "dimension_names", None) or ()
    # An HTTP server need not list its files.
    verify = list if file.is_http else partial(describe_absent_chunks, file.label, array)
    return Variable(array, attributes, dimensions, verify=verify)


def describe_absent_chunks(label: str, array: Any) -> list[str]:
    """Zarr omits a chunk that holds only the fill value, so an absent chunk is not an error."""
    if (absent_count := array.nchunks - array.nchunks_initialized) <= 0:
        return []
    return [
        f"{label}: {absent_count:,} of the {array.nchunks:,} chunks of {array.path or 'the array'} are absent, and are "
        f"read as the fill value {array.fill_value}. If they should hold other values, the Zarr store is incomplete."
    ]
