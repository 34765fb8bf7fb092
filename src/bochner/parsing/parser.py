"""Reading the pieces of a source as a schema's columns. This is the step that runs on workers."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bochner.data.blocks import Block
from bochner.data.limits import MAX_MAGNITUDE
from bochner.data.options import ReadOptions
from bochner.data.schema import UNKNOWN_CODE, Column, Schema, find_class_codes, find_codes
from bochner.errors import BochnerError, format_names
from bochner.parsing.column_matching import describe_absent_columns, match_columns
from bochner.parsing.feature_matrices import get_entries, insert_columns, mask_markers, to_canonical_csr
from bochner.parsing.inference import InferenceSample, Profiler, is_declared
from bochner.parsing.missing_markers import MissingMarkers
from bochner.parsing.profiles import (
    MAX_EXACT_INTEGER,
    ColumnProfile,
    DictionaryEncoded,
    find_large_integer_columns,
    has_padded_cells,
)
from bochner.parsing.usability import ColumnUsability
from bochner.readers import cell_values
from bochner.readers.arrow_types import cast_to_text, is_date, is_text, normalize_column
from bochner.readers.delimited import TextPartition
from bochner.readers.source import RawBatch, Source, SourcePartition
from bochner.readers.zero_padding import has_zero_padded_numbers
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array, Matrix, to_dense

_CATEGORY_NA_VALUES = (*cell_values.NA_VALUES, "na")


class CellError(BochnerError):
    """A bad cell, with the column that holds it."""

    def __init__(self, message: str, column: str, value: Any) -> None:
        super().__init__(message, column, value)
        self.column, self.value = column, value

    def __str__(self) -> str:
        return str(self.args[0])


class CellTypeError(CellError):
    """A cell that does not parse as the type of its column."""


class ProvisionalTypeError(BochnerError):
    """A column that was provisionally typed as numbers may hold codes. Ingestion then profiles all rows."""


@dataclass(frozen=True)
class ParsedBatch:
    """A piece's values. Categories and classes are still positions in the piece's own lists of words."""

    block: Block
    categories: dict[str, list[str]]
    groups: tuple[Array, list[str]] | None
    passthrough_columns: pa.Table  # columns passed through untouched
    skipped_lines: Counter[str]
    numeric_dates: frozenset[str] = frozenset()  # date features whose cells are numbers
    profiles: dict[str, ColumnProfile] = field(default_factory=dict)  # of the columns whose types ingestion verifies

    def to_block(self, schema: Schema) -> Block:
        return remap_codes(self.block, self.categories, schema)

    def summarize_usability(self, schema: Schema) -> ColumnUsability:
        """Call this after `to_block`, which writes the codes of `schema` into the block."""
        return ColumnUsability.from_block(self.block.X, schema, numeric_dates=self.numeric_dates)


def remap_codes(block: Block, words: dict[str, list[str]], schema: Schema) -> Block:
    """Turn a piece's positions into the schema's codes, in place for the features."""
    is_dense = isinstance(block.X, np.ndarray)
    for j in schema.category_sizes:
        column = schema.features[j]
        codes = np.append(schema.encode_categories(column, words[column.name]), np.nan)
        values, index = (block.X, np.s_[:, j]) if is_dense else (block.X.data, block.X.indices == j)
        values[index] = codes[values[index].astype(np.intp)]
    if schema.task != "classification" or block.y is None:
        return block
    spelt = words[schema.targets[0]]
    return replace(block, y=encode_classes(spelt, schema)[block.y])


def encode_classes(labels: Sequence[str], schema: Schema) -> Array:
    codes = find_class_codes(labels, schema.classes, schema.exact_text)
    if (codes == UNKNOWN_CODE).any():
        raise BochnerError(
            f"The label {labels[int(codes.argmin())]!r} is not among the classes {format_names(schema.classes)}."
        )
    return codes


@dataclass(frozen=True)
class Parser:
    """Reads one source as `schema`, whatever that source calls the columns."""

    schema: Schema
    names: dict[str, str]  # the source's name for each wanted column that it has
    decimal: str | None
    date_order: str | None
    markers: MissingMarkers
    passthrough_names: tuple[str, ...] = ()
    declared: frozenset[str] = frozenset()  # the columns whose strings are exact values
    profiler: Profiler | None = None  # set while the schema is provisional

    __getstate__ = without_caches

    @classmethod
    def from_source(
        cls,
        source: Source,
        schema: Schema,
        options: ReadOptions,
        *,
        targets: bool,
        keep: Sequence[str] = (),
        optional: Collection[str | None] = (),
    ) -> "Parser":
        """With `targets` false the source needs only the features and the columns to `keep`.

        The source may lack the group or weight column if `optional` names it. Its rows then have the weight 1.
        """
        names = match_columns(source, schema, keep)
        if not targets:
            schema = replace(schema, weight=None, group=None, ids=(), targets=(), task=None)
        if schema.group in optional and schema.group not in names:
            schema = replace(schema, group=None)
        weight = None if schema.weight in optional and schema.weight not in names else schema.weight
        required = [*schema.names, *filter(None, [*schema.targets, weight, schema.group, *schema.ids]), *keep]
        if absent := [name for name in required if name not in names]:
            raise BochnerError(describe_absent_columns(source, absent))
        names = {name: names[name] for name in required}
        dated = [names[column.name] for column in schema.features if column.kind == "date"]
        order = options.date_order or (dated and _detect_date_order(source, dated)) or schema.date_order
        markers = MissingMarkers.parse((*schema.missing_markers, *options.missing), source.decimal)
        text_names = [*(schema.features[j].name for j in schema.category_sizes), *schema.targets, schema.group]
        declared = frozenset(name for name in text_names if name and is_declared(source, names[name]))
        return cls(schema, names, source.decimal, order, markers, tuple(keep), declared)

    @cached_property
    def _numeric_features(self) -> list[str]:
        return [column.name for column in self.schema.features if column.kind == "number"]

    @cached_property
    def _numeric_feature_sources(self) -> list[str]:
        return [self.names[name] for name in self._numeric_features]

    @cached_property
    def _other_features(self) -> dict[int, Column]:
        return {j: column for j, column in enumerate(self.schema.features) if column.kind != "number"}

    @cached_property
    def _numeric_source_names(self) -> set[str]:
        """The source's names for the columns that it may parse itself."""
        schema = self.schema
        others = [*(schema.targets if schema.task == "regression" else ()), *filter(None, [schema.weight])]
        as_text = {self.names[name] for name in self.passthrough_names} | set(
            self.profiler.names.values() if self.profiler else ()
        )
        return {self.names[name] for name in self._numeric_features + others if name in self.names} - as_text

    def _read_batch(self, piece: SourcePartition) -> RawBatch:
        cells = piece.read_batch(self._numeric_source_names)
        if not (self.profiler and self.profiler.unverified and isinstance(piece, TextPartition)):
            return cells
        has_padding = has_zero_padded_numbers(piece.lines.data, piece.dialect.delimiter, cells.table)
        return piece.read_batch(()) if has_padding else cells

    def __call__(self, piece: SourcePartition) -> ParsedBatch:
        schema, numeric, cells = self.schema, self._numeric_features, self._read_batch(piece)
        words: dict[str, list[str]] = {}
        encoded: dict[str, DictionaryEncoded] = {}
        numeric_dates = set()
        X, others = self._read_numbers(cells, numeric, is_feature=True), {}
        for j, column in self._other_features.items():
            name = column.name
            if column.kind == "date":
                others[j] = self._convert_column(
                    cells, name, cell_values.parse_dates, self.date_order, self.markers.as_text
                )
                own = self._get_column(cells, name)
                if not (is_text(own) or is_date(own) or np.isnan(others[j]).all()):
                    numeric_dates.add(name)
            else:
                encoded[name] = self._convert_column(cells, name, cell_values.encode_distinct)
                others[j], words[name] = self._read_categories(cells, column, encoded[name])
        X = insert_columns(X, others)

        y = weight = groups = ids = None
        if schema.task == "classification":
            target = schema.targets[0]
            encoded[target] = self._convert_column(cells, target, cell_values.encode_distinct)
            y, words[target] = self._read_labels(cells, target, encoded[target])
        elif schema.task == "regression":
            y = self._read_complete_numbers(cells, list(schema.targets))
        if schema.weight:
            has_weight = schema.weight in self.names
            weight = self._read_complete_numbers(cells, [schema.weight])[:, 0] if has_weight else np.ones(len(cells))
        if schema.group:
            groups = self._read_labels(
                cells, schema.group, self._convert_column(cells, schema.group, cell_values.encode_distinct)
            )
        if schema.ids:
            texts = {name: self._convert_column(cells, name, cast_to_text) for name in schema.ids}
            ids = np.stack([_encode_ids(texts[name]) for name in schema.ids], axis=1)
            encoded |= {name: (np.arange(len(text)), text) for name, text in texts.items()}  # few values repeat
        kept = pa.table({name: cells.get_column(self.names[name]) for name in self.passthrough_names})
        profiles = self.profiler.profile_batch(cells, encoded) if self.profiler else {}
        block = Block(X, y, weight, ids=ids)
        return ParsedBatch(block, words, groups, kept, cells.skipped_lines, frozenset(numeric_dates), profiles)

    def _get_column(self, cells: RawBatch, name: str) -> pa.Array:
        return normalize_column(cells.get_column(self.names[name]))

    def _convert_column(self, cells: RawBatch, name: str, convert: Callable[..., Any], *arguments: Any) -> Any:
        column = self._get_column(cells, name)
        try:
            return convert(column, *arguments)
        except cell_values.CellConversionError as bad:
            raise self._build_cell_error(cells, name, bad.row, bad.problem, CellTypeError) from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            row, problem = max(0, pc.index(column.is_valid(), True).as_py()), f"has the unsuitable type {column.type}."
            raise self._build_cell_error(cells, name, row, problem, CellTypeError) from None

    def _build_cell_error(
        self, cells: RawBatch, name: str, row: int, problem: str, cls: type[CellError] = CellError
    ) -> CellError:
        try:
            value = cells.get_column(self.names[name])[row].as_py()
        except (OverflowError, ValueError):  # a date beyond Python's range
            value = None
        shown = "the cell" if value is None else repr(value)[:80]
        return cls(f"{cells.locate_row(row)}, column {self.names[name]!r}: {shown} {problem}", name, value)

    def _read_categories(self, cells: RawBatch, column: Column, encoded: DictionaryEncoded) -> tuple[Array, list[str]]:
        indices, distinct = encoded
        known, markers = column.categories, self.markers.as_text
        if column.matching != "exact":
            edited = cell_values.trim_and_mask(distinct, (*_CATEGORY_NA_VALUES, *markers))
        elif column.name in self.declared:
            edited = _mask_markers(distinct, markers)
        else:  # text cannot mark nulls, so a cell that spells a declared value is that value
            edited = cell_values.trim_and_mask(distinct, (*_CATEGORY_NA_VALUES, *markers) if known else ("", *markers))
            edited = _restore_known_values(distinct, edited, known)
        codes, words = cell_values.merge_distinct(indices, edited)
        if known and not self.schema.exact_text and not is_text(self._get_column(cells, column.name)):
            # A typed number has lost its spelling, so 501 stands for the category 00501.
            matches = find_codes(words, known, "loose")
            words = [word if code == UNKNOWN_CODE else known[code] for word, code in zip(words, matches, strict=True)]
        return codes, words

    def _read_labels(self, cells: RawBatch, name: str, encoded: DictionaryEncoded) -> tuple[Array, list[str]]:
        """The class labels or the groups."""
        indices, distinct = encoded
        is_target, markers = name != self.schema.group, self.markers.non_numeric
        if name not in self.declared:
            edited = cell_values.trim_and_mask(distinct, (*cell_values.NA_VALUES, *markers))
            edited = _restore_known_values(distinct, edited, self.schema.classes if is_target else ())
        else:
            edited = (
                _mask_markers(distinct, markers) if is_target else cell_values.trim_and_mask(distinct, ("", *markers))
            )
        column = self._get_column(cells, name)
        codes, words = cell_values.merge_distinct(indices, edited)
        if self.decimal == ",":
            words = [word.replace(",", ".") if cell_values.is_formatted_number(word) else word for word in words]
        # "NA" among numbers is a missing value; among words it may be North America.
        missing = [code for code, word in enumerate(words) if word.lower() in cell_values.NUMERIC_NA_VALUES]
        is_numeric = missing and len(words) > len(missing) == sum(
            not cell_values.is_formatted_number(word) for word in words
        )
        if is_text(column) and (pa.types.is_dictionary(column.type) or not is_numeric):
            missing = []
        missing = [code for code in missing if words[code] not in self.schema.classes]
        if is_target and self.markers.numbers:
            numbers = np.array([float(word) if cell_values.is_plain_number(word) else np.nan for word in words])
            missing += np.flatnonzero(self.markers.find_in_target(numbers)).tolist()
        self._reject_missing_values(cells, [name], np.isin(codes, [-1, *missing])[:, None])
        return codes, words

    def _read_numbers(self, cells: RawBatch, names: list[str], is_feature: bool) -> Matrix:
        source_names = self._numeric_feature_sources if is_feature else [self.names[name] for name in names]
        X = cells.get_numeric_matrix(source_names) if names else None
        if X is None and cells.matrix is not None and any(map(cells.is_in_matrix, source_names)):
            X = cells.get_numeric_matrix([name for name in source_names if cells.is_in_matrix(name)])
            others = {j: names[j] for j, name in enumerate(source_names) if not cells.is_in_matrix(name)}
            X = insert_columns(X, {j: self._parse_numbers(cells, name, is_feature) for j, name in others.items()})
        elif X is None:
            X = np.empty((len(cells), len(names)), order="F")
            for j, name in enumerate(names):
                X[:, j] = self._parse_numbers(cells, name, is_feature)
        X = X.astype(np.result_type(X.dtype, np.float32), copy=False)
        if not isinstance(X, np.ndarray):
            X = to_canonical_csr(X) if is_feature else to_dense(X)
        if is_feature and self.markers.numbers:
            X = mask_markers(X, self.markers)
        values = get_entries(X)
        magnitude = max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) if values.size else 0
        if magnitude > MAX_MAGNITUDE:
            row, j = (int(indices[0]) for indices in (abs(X) > MAX_MAGNITUDE).nonzero())
            advice = "Correct it, or declare it with `missing=...`." if is_feature else "Correct it or remove the row."
            raise self._build_cell_error(
                cells, names[j], row, f"is beyond the limit of {MAX_MAGNITUDE:g}. {advice}", CellTypeError
            )
        if self.profiler and magnitude >= MAX_EXACT_INTEGER and isinstance(X, np.ndarray):
            for name in (
                names[j] for j in np.flatnonzero(find_large_integer_columns(X)) if self._is_provisional(names[j])
            ):
                raise ProvisionalTypeError(f"Column {name!r} has integers beyond 2**53.")
        return X

    def _parse_numbers(self, cells: RawBatch, name: str, is_feature: bool) -> Array:
        markers = self.markers.as_text if is_feature else self.markers.non_numeric
        values = self._convert_column(cells, name, cell_values.parse_numbers, self.decimal, markers)
        if self._is_provisional(name) and has_padded_cells(self._get_column(cells, name), markers):
            raise ProvisionalTypeError(f"Column {name!r} has zero-padded cells.")
        return values

    def _is_provisional(self, name: str) -> bool:
        """Whether a column is typed as numbers on the evidence of the first rows, and no profile verifies that."""
        return self.profiler is not None and name in self.profiler.unverified

    def _read_complete_numbers(self, cells: RawBatch, names: list[str]) -> Array:
        X = self._read_numbers(cells, names, is_feature=False).astype(np.float64, order="C")
        missing = np.isnan(X)
        for j, name in enumerate(names if self.markers.numbers else ()):
            is_zero_weight = (X[:, j] == 0) & (name == self.schema.weight)
            missing[:, j] |= self.markers.find_in_target(X[:, j]) & ~is_zero_weight
        self._reject_missing_values(cells, names, missing)
        return X

    def _reject_missing_values(self, cells: RawBatch, names: list[str], missing: Array) -> None:
        if missing.any():
            row, j = np.argwhere(missing)[0]
            problem = "is missing, which only a feature may be. Fill it in or remove the row."
            raise self._build_cell_error(cells, names[j], row, problem)


def _mask_markers(distinct: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Declared values as they are, null where they are empty or the user declares them missing."""
    is_missing = pc.equal(distinct, "")
    if markers:
        is_missing = pc.or_(is_missing, cell_values.trim_and_mask(distinct, markers).is_null())
    return pc.if_else(is_missing, None, distinct)


def _restore_known_values(distinct: pa.Array, edited: pa.Array, known: tuple[str, ...]) -> pa.Array:
    """Undo the trimming and masking of the cells that spell one of the `known` values."""
    if not known or edited.equals(distinct):
        return edited
    known_values = pa.array([word for word in known if word], pa.string())
    stripped = pc.utf8_trim_whitespace(distinct)
    edited = pc.if_else(pc.is_in(stripped, known_values), stripped, edited)
    return pc.if_else(pc.is_in(distinct, known_values), distinct, edited)


def _encode_ids(text: pa.Array) -> Array:
    """The cells as UTF-8 bytes of one width."""
    text = text.fill_null("")
    if not (width := pc.max(pc.binary_length(text)).as_py()):
        return np.zeros(len(text), "S1")
    return np.frombuffer(pc.ascii_rpad(text, width, "\0").buffers()[2], f"S{width}", len(text))


def _detect_date_order(source: Source, columns: list[str]) -> str | None:
    head = InferenceSample(source)
    chunks = (chunk for name in columns for chunk in head.get_chunks(name) if is_text(chunk))
    return cell_values.choose_date_order(
        {key for c in chunks for key in cell_values.find_date_orders(cell_values.trim_and_mask(c, ()))}
    )
