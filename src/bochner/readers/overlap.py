"""Refusing an output that would replace an input of the same command or job."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bochner.errors import BochnerError
from bochner.files import is_local, locate
from bochner.readers.locations import InputFile, find_files, is_zarr
from bochner.types import Location


def check_outputs_preserve_inputs(
    outputs: Iterable[Location | None], inputs: Iterable[Location | InputFile | None]
) -> None:
    """Raise if an output is an input, contains one, or lies in an input store. Inputs may be globs or directories."""
    output_files, input_files = [InputFile(*locate(location)) for location in filter(None, outputs)], []
    for pattern in filter(None, inputs):
        with suppress(FileNotFoundError, BochnerError):  # reported when the input is opened
            input_files += [pattern] if isinstance(pattern, InputFile) else find_files(os.fspath(pattern))
    for output in output_files:
        for file in input_files:
            if _contains(output, file) or (_contains(file, output) and is_zarr(file)):
                raise BochnerError(
                    f"The output {output.label} is also the input {file.label}, contains it or lies in it. "
                    "Choose another name."
                )


def _contains(outer: InputFile, inner: InputFile) -> bool:
    """Whether `inner` is `outer` or lies below it, under any spelling of a local path."""
    if not (is_local(outer.filesystem) and is_local(inner.filesystem)):
        is_same_protocol = outer.filesystem.protocol == inner.filesystem.protocol
        return is_same_protocol and f"{inner.path}/".startswith(outer.path.rstrip("/") + "/")
    if not os.path.exists(outer.path):
        return False
    resolved = Path(os.path.realpath(inner.path))
    return any(os.path.exists(path) and path.samefile(outer.path) for path in (resolved, *resolved.parents))
