"""Detecting zero-padded codes, such as 038, in text that Arrow has already parsed as numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bochner.types import Array

ZERO_PADDED_PATTERN = r"^0\d+$"
_TILE_BYTES = 1 << 18  # the temporaries stay in the L2 cache
_SAMPLE_ROW_COUNT = 512
_MIN_INTEGER_FRACTION = 0.005  # well below the fraction of codes that makes a column of fractions a category


def has_zero_padded_numbers(data: bytes | bytearray, delimiter: str, table: pa.Table) -> bool:
    """Whether `data` has more zero-padded integers than the string columns of `table`, its parsed form, have."""
    types = table.schema.types
    if not _has_integers(table.select([j for j, type_ in enumerate(types) if type_ == pa.float64()])):
        return False
    separator = delimiter.encode()[-1]
    count = _count_padded_tokens(np.frombuffer(data, np.uint8), separator)
    for j in (j for j, type_ in enumerate(types) if count > 0 and type_ == pa.string()):
        joined = pc.binary_join_element_wise(table.column(j).combine_chunks().drop_null(), "", "\n")
        size = pc.sum(pc.binary_length(joined), min_count=0).as_py()
        count -= _count_padded_tokens(np.frombuffer(joined.buffers()[2], np.uint8, size), separator) if size else 0
    return count > 0


def _has_integers(table: pa.Table) -> bool:
    """Whether evenly spaced rows show whole numbers in any column. Tables of measurements need no scan."""
    if not (table.num_columns and len(table)):
        return False
    if len(table) > 2 * _SAMPLE_ROW_COUNT:
        table = table.take(np.linspace(0, len(table) - 1, _SAMPLE_ROW_COUNT, dtype=np.intp))
    X = np.asarray(table.combine_chunks().to_batches()[0].to_tensor(null_to_nan=True, row_major=False))
    is_whole = (np.rint(X) == X) | np.isnan(X)  # the sample says little about a column that is mostly null
    return bool((is_whole.mean(axis=0) > _MIN_INTEGER_FRACTION).any())


def _is_boundary(text: Array, separator: int) -> Array:
    is_boundary = text == separator
    is_boundary |= text <= ord('"')  # line breaks, spaces and quotes
    return is_boundary


def _count_padded_tokens(text: Array, separator: int) -> int:
    """The number of runs of digits that start with 0, have a further digit, and lie between boundaries."""
    starts = [np.zeros(int(text[:1].tobytes() == b"0" and text[1:2].tobytes().isdigit()), np.intp)]
    for offset in range(0, len(text), _TILE_BYTES):
        tile = text[offset : offset + _TILE_BYTES + 2]
        found = _is_boundary(tile[:-2], separator)
        found &= tile[1:-1] == ord("0")
        found &= tile[2:] - ord("0") < 10
        if found.any():
            starts.append(np.flatnonzero(found) + offset + 1)
    count, ends = 0, np.concatenate(starts) + 2
    while len(ends):
        count += int(np.count_nonzero(ends == len(text)))
        ends = ends[ends < len(text)]
        count += int(np.count_nonzero(_is_boundary(text[ends], separator)))
        ends = ends[text[ends] - ord("0") < 10] + 1
    return count
